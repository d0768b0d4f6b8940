// Streams a chat completion through the admin API.

import { ApiError, noAnswer, send } from "./api.js";

/**
 * @typedef {object} Listener
 * @property {(id: string | null) => void} onStart
 * @property {(delta: {content?: unknown, reasoning?: unknown, reasoning_content?: unknown}) => void} onDelta
 */

/** @type {(keyId: string, body: object, signal: AbortSignal, listener: Listener) => Promise<void>} */
export async function streamChat(keyId, body, signal, { onStart, onDelta }) {
  const response = await send("keys_chat", { id: keyId }, { body, signal });
  onStart(response.headers.get("x-tacho-request-id"));
  for await (const data of events(response)) {
    if (data === "[DONE]") return;
    const chunk = JSON.parse(data);
    // Once a stream has begun, an error is its last event.
    if (chunk.error)
      throw new ApiError(502, { ...chunk.error, message: String(chunk.error.message) });
    onDelta(chunk.choices?.[0]?.delta ?? {});
  }
}

/**
 * The data of each server-sent event. `EventSource` cannot send a POST.
 * @param {Response} response
 * @returns {AsyncGenerator<string>}
 */
async function* events(response) {
  const reader = response.body?.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  /** @type {string[]} */
  let data = [];
  while (reader) {
    const { value, done } = await reader.read().catch(() => Promise.reject(noAnswer()));
    if (done) return;
    const lines = (unfinished + value).split(/\r?\n/);
    unfinished = lines.pop() ?? "";
    for (const line of lines) {
      if (line.startsWith("data:")) data.push(line.slice("data:".length).trim());
      if (line !== "" || data.length === 0) continue;
      yield data.join("\n");
      data = [];
    }
  }
}
