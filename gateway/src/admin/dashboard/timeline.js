// Where a request's time went, by the gateway's clock and by the engine's.

import { at, legend, roundStep } from "./charts.js";
import { h, svg } from "./dom.js";
import { duration } from "./format.js";
import { card, table } from "./parts.js";

/** @typedef {{label: string, tone: string, start: number, ms: number}} Span */
/** @typedef {[label: string, tone: string, ms: Figure]} Phase */

/** @type {(receipt: Receipt) => Child} */
export function timeline(receipt) {
  const gateway = byGateway(receipt);
  const engine = byEngine(receipt, gateway);
  const spans = [...gateway, ...engine];
  if (spans.length === 0) return null;
  const end = Math.max(...spans.map(({ start, ms }) => start + ms)) || 1;
  const phases = [...new Map(spans.map((span) => [span.label, span])).values()];
  const caveat =
    engine.length > 0
      ? "The engine gives lengths, not moments, so where its bar starts is inferred."
      : "The engine gave no times of its own.";
  const prefill =
    gateway.some(({ label }) => label === "Prefill") &&
    "The gateway's prefill includes the network and the engine's own queue. ";
  const lanes = [lane("Gateway", gateway, end), lane("Engine", engine, end), axis(end)];
  return card(
    "Timeline",
    legend(phases),
    h("div", { class: "timeline" }, lanes),
    comparison(receipt, phases, gateway, engine),
    h("p", { class: "note" }, prefill, caveat),
  );
}

/** @type {(start: number, phases: Phase[]) => Span[]} */
function inTurn(start, phases) {
  return phases.flatMap(([label, tone, ms]) => {
    if (ms === null) return [];
    const span = { label, tone, start, ms: Math.max(ms, 0) };
    start += span.ms;
    return [span];
  });
}

/** @type {(receipt: Receipt) => Span[]} */
function byGateway({ latency, attempts }) {
  const { budget_wait_ms: budget, queue_ms: queue, total_ms: total } = latency;
  const waited = (budget ?? 0) + (queue ?? 0);
  // Reckoned back from the end, so that the pauses between attempts are not taken for prefill.
  const last = attempts.length > 1 ? attempts.at(-1) : undefined;
  const retries = last && total !== null ? Math.max(total - last.ms - waited, 0) : 0;
  const sent = waited + retries;
  // A first token that the engine timed is no moment on the gateway's clock.
  const first = latency.ttft_source === "gateway" ? latency.ttft_ms : null;
  const isUnsplit = first === null && total !== null && attempts.length > 0;
  return inTurn(0, [
    ["Budget wait", "idle", budget || null],
    ["Queue", "warn", queue],
    ["Earlier attempts", "bad", retries || null],
    ["Prefill", "second", first === null ? null : first - sent],
    ["Decode", "first", first === null || total === null ? null : total - first],
    ["Upstream call", "idle", isUnsplit ? total - sent : null],
  ]);
}

/**
 * Its prefill ends at the first token, where the gateway saw one.
 * @type {(receipt: Receipt, gateway: Span[]) => Span[]}
 */
function byEngine({ engine }, gateway) {
  const startOf = (/** @type {string} */ label) => gateway.find((it) => it.label === label)?.start;
  const first = startOf("Decode");
  const start = first === undefined ? startOf("Upstream call") : first - (engine.prefill_ms ?? 0);
  return inTurn(Math.max(start ?? 0, 0), [
    ["Prefill", "second", engine.prefill_ms],
    ["Decode", "first", engine.decode_ms],
  ]);
}

/** @type {(title: string, spans: Span[], end: number) => Child} */
function lane(title, spans, end) {
  const words = (/** @type {Span} */ { label, ms }) => `${label} ${duration(ms)}`;
  const bars = spans.map((span) => {
    const place = { x: at(span.start / end), width: at(span.ms / end), height: "100%" };
    const bar = svg("rect", { class: `bar ${span.tone}`, ...place }, svg("title", {}, words(span)));
    const isRoomy = span.ms / end > 0.16;
    return [bar, isRoomy && svg("text", { x: place.x, dx: 10, y: "50%" }, words(span))];
  });
  const label = `${title}: ${spans.map(words).join(", ")}`;
  const track = svg("svg", { class: "lane", role: "img", "aria-label": label }, bars);
  return spans.length > 0 && [h("span", {}, title), track];
}

/** @type {(end: number) => Child} */
function axis(end) {
  const step = roundStep(end, 5);
  const ticks = Array.from({ length: Math.floor(end / step) + 1 }, (_, index) => {
    const x = at((index * step) / end);
    const mark = svg("line", { class: "grid", x1: x, x2: x, y2: 5 });
    return [mark, svg("text", { class: "tick", x, y: 18 }, duration(index * step))];
  });
  return [h("span"), svg("svg", { class: "axis", "aria-hidden": "true" }, ticks)];
}

/** @type {(receipt: Receipt, phases: Span[], gateway: Span[], engine: Span[]) => Child} */
function comparison(receipt, phases, gateway, engine) {
  /** @type {(spans: Span[], label: string) => Figure} */
  const length = (spans, label) => spans.find((span) => span.label === label)?.ms ?? null;
  const rows = [
    ...phases.map(({ label }) => ({
      label,
      ours: length(gateway, label),
      its: length(engine, label),
    })),
    { label: "Each token", ours: receipt.latency.itl_ms.mean, its: receipt.engine.itl_ms },
    { label: "Total", ours: receipt.latency.total_ms, its: null },
  ];
  /** @type {(row: {ours: Figure, its: Figure}) => Child} */
  const gap = ({ ours, its }) => {
    if (ours === null || its === null) return null;
    const more = Number((ours - its).toFixed(2));
    return [more > 0 && "+", more < 0 && "−", duration(Math.abs(more))];
  };
  return table(
    rows.filter(({ ours, its }) => ours !== null || its !== null),
    [
      ["Phase", (row) => row.label],
      ["Gateway", (row) => duration(row.ours), "number"],
      ["Engine", (row) => duration(row.its), "number"],
      ["Difference", gap, "number"],
    ],
  );
}
