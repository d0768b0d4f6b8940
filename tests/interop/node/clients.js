// The servers are started by test_node_sdk.py, which names them in the environment.

import OpenAI from "openai";

// A retry would hide a failure and leave a second receipt.
const options = { maxRetries: 0, timeout: 120_000 };

export const gateway = new OpenAI(options);
export const engine = new OpenAI({ ...options, baseURL: `${process.env.ENGINE_URL}/v1`, apiKey: "unused" });
export const model = process.env.ENGINE_MODEL;
export const isLlamaCpp = process.env.ENGINE_KIND === "llama.cpp";

const story = "Write a long story about a lighthouse keeper.";
// llama.cpp's cache changes the counts that it reports. Ollama ignores the field.
const common = { model, temperature: 0, max_tokens: 12, cache_prompt: false };

export const chat = { ...common, messages: [{ role: "user", content: story }] };
export const completion = { ...common, prompt: `${story}\n\nOnce` };

export function create(client, request) {
  return (request.messages ? client.chat.completions : client.completions).create(request);
}

export function receiptOf(response) {
  return gateway.get(`/receipts/${response.headers.get("x-tacho-request-id")}`);
}

/** Puts its type in place of each id, date and duration, so that a lost one still shows. */
export function steady(reply) {
  const varies = /^id$|^created$|_ms$|_per_second$/;
  return JSON.parse(JSON.stringify(reply), (key, value) => (varies.test(key) ? typeof value : value));
}
