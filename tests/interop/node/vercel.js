// Runs a tool loop with the Vercel AI SDK's default OpenAI provider, for test_continuation.py.
// Usage: node vercel.js BASE_URL KEY generateText|streamText

import { createOpenAI } from "@ai-sdk/openai";
import { generateText, stepCountIs, streamText, tool } from "ai";
import { z } from "zod";
import process from "node:process";

const [baseURL, apiKey, mode] = process.argv.slice(2);
const inputTypes = [];
const errors = [];

function recordingFetch(url, options) {
  inputTypes.push(JSON.parse(options.body).input.map((item) => item.type ?? "message"));
  return fetch(url, options);
}

const weather = tool({
  description: "Tells the weather in a city.",
  inputSchema: z.object({ city: z.string() }),
  execute: ({ city }) => `It is snowing in ${city}.`,
});

const result = await { generateText, streamText }[mode]({
  model: createOpenAI({ baseURL, apiKey, fetch: recordingFetch })("chat"),
  prompt: "What is the weather in Tokyo and in Paris?",
  tools: { weather },
  stopWhen: stepCountIs(5),
  maxRetries: 0,
  onError: ({ error }) => errors.push(String(error.message ?? error)),
});

const text = await result.text;
const usage = (await result.steps).map(({ usage }) => [usage.inputTokens, usage.outputTokens]);
console.log(JSON.stringify({ text, usage, inputTypes, errors }));
