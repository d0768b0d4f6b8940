import assert from "node:assert/strict";
import { test } from "node:test";

import { chat, completion, create, engine, gateway, isLlamaCpp, model, receiptOf, steady } from "./clients.js";

const modes = {
  blocking: {},
  stream: { stream: true },
  "stream with usage": { stream: true, stream_options: { include_usage: true } },
};

async function generate(client, request) {
  const { data, response } = await create(client, request).withResponse();
  return { reply: request.stream ? await Array.fromAsync(data) : data, response };
}

test("the models are the engine's", async () => {
  const models = await Array.fromAsync(gateway.models.list());
  assert.deepEqual(models.map(({ id }) => id), [model]);
});

for (const [route, call] of Object.entries({ chat, completion })) {
  // This call also warms Ollama's cache, so the two that are compared find it in the same state.
  let usage;

  for (const [name, mode] of Object.entries(modes)) {
    test(`${route}, ${name}: the engine's reply and a true receipt`, async () => {
      usage ??= (await create(engine, call)).usage;
      const direct = await generate(engine, { ...call, ...mode });
      const relayed = await generate(gateway, { ...call, ...mode });
      assert.deepEqual(steady(relayed.reply), steady(direct.reply));

      const { outcome, stream, tokens, latency, speed, flags } = await receiptOf(relayed.response);
      assert.deepEqual([outcome, stream], ["ok", "stream" in mode]);
      assert.deepEqual([tokens.input, tokens.output], [usage.prompt_tokens, usage.completion_tokens]);
      assert.ok(latency.ttft_ms > 0 && latency.itl_ms.mean > 0);
      assert.equal(speed.method, isLlamaCpp ? "timings" : "usage_wall");
      assert.deepEqual(flags, isLlamaCpp ? [] : ["cached_unknown"]);
    });
  }
}

test("the SDK's stream helper builds a whole reply", async () => {
  const stream_options = { include_usage: true };
  const blocking = await create(gateway, chat);
  const streamed = await gateway.chat.completions.stream({ ...chat, stream_options }).finalChatCompletion();
  assert.equal(streamed.choices[0].finish_reason, "length");
  assert.ok(streamed.choices[0].message.content);
  assert.deepEqual(streamed.usage, blocking.usage);
});
