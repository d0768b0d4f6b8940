import assert from "node:assert/strict";
import { test } from "node:test";
import { setTimeout } from "node:timers/promises";

import OpenAI from "openai";

import { chat, create, engine, gateway, isLlamaCpp, receiptOf } from "./clients.js";

async function failure(call) {
  return call.then(
    () => assert.fail("the call succeeded"),
    (error) => error,
  );
}

for (const stream of [false, true]) {
  test(`a bad key is an AuthenticationError (stream: ${stream})`, async () => {
    const error = await failure(create(gateway.withOptions({ apiKey: "not-a-key" }), { ...chat, stream }));
    assert.ok(error instanceof OpenAI.AuthenticationError, error);
    assert.equal(error.code, "invalid_api_key");
  });

  test(`an unknown model is a NotFoundError (stream: ${stream})`, async () => {
    const error = await failure(create(gateway, { ...chat, model: "no-such-model", stream }));
    assert.ok(error instanceof OpenAI.NotFoundError, error);
    assert.equal(error.code, "model_not_found");
  });

  test(`the engine's own 400 is relayed (stream: ${stream})`, async () => {
    // Ollama truncates a prompt that is too long, so it is given something else to refuse.
    const fault = isLlamaCpp
      ? { messages: [{ role: "user", content: "word ".repeat(5000) }] }
      : { logprobs: true, top_logprobs: 100 };
    const direct = await failure(create(engine, { ...chat, ...fault, stream }));
    const relayed = await failure(create(gateway, { ...chat, ...fault, stream }));
    assert.ok(relayed instanceof OpenAI.BadRequestError, relayed);
    assert.deepEqual(relayed.error, direct.error);
  });
}

test("breaking out of a stream cancels it", { timeout: 120_000 }, async () => {
  const request = { ...chat, max_tokens: 1500, ignore_eos: true, stream: true };
  const { data, response } = await create(gateway, request).withResponse();
  let seen = 0;
  for await (const chunk of data) {
    if (chunk.choices[0].delta.content && ++seen === 10) break;
  }

  // The request settles a moment after its client has left.
  let receipt;
  while (!receipt) {
    await setTimeout(20);
    receipt = await receiptOf(response).catch((error) => {
      if (!(error instanceof OpenAI.NotFoundError)) throw error;
    });
  }
  assert.equal(receipt.outcome, "cancelled");
  assert.equal(receipt.tokens.source, isLlamaCpp ? "timings" : "estimated");
  assert.ok(receipt.tokens.output >= seen);
});
