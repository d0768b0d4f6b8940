// Receipts as the rows of a table, and the main figures of one.

import { h } from "../lib/dom.js";
import { METHODS, count, duration, speed, when } from "../lib/format.js";
import { SETTLED_INTERVAL_MS, read } from "../lib/resources.js";
import { href } from "../lib/route.js";
import { amount, receiptCost, receiptTokens } from "./amounts.js";
import { badge, code, name, tiles } from "./parts.js";
import { remarked, table } from "./table.js";

/** @type {(request: {id: string}, at: string) => Child} */
export function rowLink({ id }, at) {
  return h("a", { class: "whole-row", href: href("requests", { id }) }, when(at));
}

/** @type {(receipts: Receipt[]) => Child} */
export function receiptsTable(receipts) {
  return table(
    receipts,
    [
      ["Time", (receipt) => rowLink(receipt, receipt.started_at)],
      ["Outcome", (receipt) => remarked(badge(receipt.outcome), code(receipt.error?.code))],
      ["Tenant", (receipt) => remarked(name(receipt.tenant), name(receipt.end_user))],
      ["Model", (receipt) => remarked(name(receipt.served_model), name(receipt.upstream))],
      ["Input", (receipt) => receiptTokens(receipt, "input"), "number"],
      ["Output", (receipt) => receiptTokens(receipt, "output"), "number"],
      ["First token", (receipt) => duration(receipt.latency.ttft_ms), "number"],
      ["Total", (receipt) => duration(receipt.latency.total_ms), "number"],
      ["Cost", receiptCost, "number"],
    ],
    (receipt) => receipt.id,
  );
}

/** @type {(receipt: Receipt) => Child} */
export function receiptTiles(receipt) {
  const { ttft_ms: ttft, ttft_source: source, itl_ms: itl, total_ms: total } = receipt.latency;
  const { tokens_per_second: rate, method } = receipt.speed;
  const counts = [receiptTokens(receipt, "input"), receiptTokens(receipt, "output")];
  return tiles([
    ["Time to first token", duration(ttft), source && `by the ${source}'s clock`],
    [
      "Inter-token latency",
      duration(itl.mean),
      itl.max !== null && `mean · longest gap ${duration(itl.max)}`,
    ],
    ["Speed", speed(rate), method && METHODS[method]],
    ["Total time", duration(total)],
    [
      "Tokens",
      counts.some(Boolean) ? [counts[0] ?? "?", " + ", counts[1] ?? "?"] : null,
      "input + output",
    ],
    ["Cost", receiptCost(receipt)],
  ]);
}

/** @type {(request: Running) => Child} */
export function runningTiles({ progress, elapsed_ms: elapsed, output_tokens: output, cost }) {
  return tiles([
    ["Time to first token", duration(progress.ttft_ms), progress.ttft_ms === null && "None yet"],
    ["Running for", duration(elapsed)],
    ["Output tokens", output === null ? null : `≈ ${count(output)}`, "so far"],
    ["Cost", cost === null ? null : ["≈ ", amount(cost)], "so far"],
  ]);
}

/**
 * It is asked for again only while the request runs.
 * @type {(id: string, runningIntervalMs: number) => Resource<Explanation>}
 */
export function readExplanation(id, runningIntervalMs) {
  const intervalMs = (/** @type {Explanation} */ { running }) =>
    running ? runningIntervalMs : SETTLED_INTERVAL_MS;
  return read("requests_explain", { id }, { intervalMs });
}
