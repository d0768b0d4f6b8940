// What an engine says of itself. It describes the whole server, and never one request.

import { lines, sparkline } from "./charts.js";
import { h } from "../lib/dom.js";
import { bytes, count, duration, percent, speed, when } from "../lib/format.js";
import { DASH, facts, note, tiles } from "./parts.js";

/**
 * The first tile is the gateway's own count, so every engine has it.
 * @type {(upstream: Upstream) => Child}
 */
export function strip({ in_flight: inFlight, queued, concurrency, telemetry }) {
  const history = telemetry?.history ?? [];
  /** @type {(figure: Exclude<keyof Reading, "at">, top?: number) => Child} */
  const trend = (figure, top) => {
    const values = history.map((reading) => reading[figure]);
    const tone = telemetry?.error ? "idle" : "first";
    return values.length > 1 && sparkline({ label: figure, tone, values }, top);
  };
  const places = concurrency !== null && h("small", {}, ` of ${count(concurrency)}`);
  const rate = history.at(-1)?.output_tokens_per_second;
  // What was last read says nothing of now.
  const live = (/** @type {string | null} */ text) => (text && telemetry?.error ? DASH : text);
  /** @type {Fact[]} */
  const figures = [
    ["In flight from Tacho", [count(inFlight), places], `${count(queued)} in Tacho's queue`],
    ["Running", live(count(telemetry?.running)), trend("running")],
    ["Waiting", live(count(telemetry?.waiting)), trend("waiting")],
    ["KV cache", live(percent(telemetry?.kv_usage)), trend("kv_usage", 1)],
    ["Output", live(speed(rate)), trend("output_tokens_per_second")],
  ];
  const known = figures.filter(([, value]) => value);
  if (known.length > 1) return tiles(known);
  return tiles([
    ["In flight from Tacho", [count(inFlight), places]],
    ["In Tacho's queue", count(queued)],
  ]);
}

/** @type {(telemetry: Telemetry) => Child} */
export function selfReport(telemetry) {
  const { draft, comparison } = telemetry;
  const rows = facts([
    ["Requests", count(telemetry.requests)],
    ["Input tokens", count(telemetry.input_tokens)],
    ["Output tokens", count(telemetry.output_tokens)],
    [
      "Unmetered output",
      count(comparison?.unmetered_output_tokens),
      comparison && `or more, since ${when(comparison.since)}`,
    ],
    ["Prefix cache hits", percent(telemetry.prefix_hit_rate)],
    ["Drafts accepted", percent(draft?.acceptance), `of ${count(draft?.tokens) ?? "its"} tokens`],
    latency("Time to first token", telemetry.ttft_ms),
    latency("Inter-token latency", telemetry.itl_ms),
    latency("Whole request", telemetry.total_ms),
    ["Slots", count(telemetry.slots)],
    ["Context", count(telemetry.context), "tokens"],
    ["KV cache size", count(telemetry.kv_tokens), "tokens"],
    ["KV cache memory, when full", bytes(telemetry.kv_bytes)],
    ["Preemptions", count(telemetry.preemptions)],
    ["Restarts seen", count(telemetry.restarts || null)],
  ]);
  const scope = "The whole server since it started, whoever called it. Never one request.";
  const report = [h("h3", {}, "Reported by the engine"), note(scope), rows];
  const curve = draft && draftCurve(draft);
  return h("div", { class: "report", "data-key": "report" }, rows && h("div", {}, report), curve);
}

/** @type {(label: string, histogram: Histogram | null) => Fact} */
function latency(label, histogram) {
  const tail = duration(histogram?.p95);
  return [label, duration(histogram?.mean), tail ? `mean · p95 ${tail}` : "mean"];
}

/** @type {(draft: Draft) => Child} */
function draftCurve({ positions, counts_ended_as_rejected: countsEnded }) {
  if (positions.length === 0) return null;
  const title = "Draft acceptance by position";
  const labels = positions.map((_, index) => `#${index + 1}`);
  const series = [{ label: "Accepted", tone: "first", values: positions }];
  const caption = countsEnded
    ? "Of the drafts accepted up to the place before, the share accepted here too. This engine counts a draft that had ended as rejected, so the curve also falls where drafts are short."
    : "Of the drafts that were long enough and right so far, the share accepted at each place.";
  return h(
    "div",
    {},
    h("h3", {}, title),
    note(caption),
    lines({ title, labels, series, format: percent, top: 1, across: "Position" }),
  );
}
