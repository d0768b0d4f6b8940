// Where a request's time went, by the gateway's clock and by the engine's.

import { h, svg } from "../lib/dom.js";
import { duration } from "../lib/format.js";
import { byEngine, byGateway, causes } from "../lib/phases.js";
import { at, legend, roundStep } from "./charts.js";
import { card, joined, note } from "./parts.js";
import { table } from "./table.js";

/** @import { Span } from "../lib/phases.js" */

/** @type {(receipt: Receipt) => Child} */
export function timeline(receipt) {
  const gateway = byGateway(receipt);
  const engine = byEngine(receipt, gateway);
  const inferred = causes(receipt, gateway);
  const spans = [...gateway, ...engine, ...inferred];
  if (spans.length === 0) return null;
  const end = Math.max(...spans.map(({ start, ms }) => start + ms)) || 1;
  const phases = [...new Map(spans.map((span) => [span.label, span])).values()];
  const lanes = [
    lane("Gateway", gateway, end),
    lane("Engine", engine, end),
    lane("Causes", inferred, end),
  ];
  const isOld = receipt.attempts.some((attempt) => attempt.start_ms === null);
  const longest = receipt.latency.itl_ms.max;
  const remarks = [
    gateway.some(({ label }) => label === "Prefill") &&
      "The gateway's prefill includes the network and the engine's own queue.",
    engine.length > 0
      ? "The engine gives lengths, not moments, so where its bar starts is inferred."
      : "The engine gave no times of its own.",
    inferred.length > 0 && "Causes are inferences.",
    isOld &&
      longest !== null &&
      `This receipt does not say when its longest gap, of ${duration(longest)}, came.`,
  ];
  return card(
    "Timeline",
    legend(phases),
    h("div", { class: "timeline" }, lanes, axis(end)),
    comparison(receipt, gateway, engine),
    note(joined(remarks, " ")),
  );
}

/** @type {(title: string, spans: Span[], end: number) => Child} */
function lane(title, spans, end) {
  const words = (/** @type {Span} */ { label, ms }) => `${label} ${duration(ms)}`;
  const bars = spans.map((span) => {
    const place = { x: at(span.start / end), width: at(span.ms / end), height: "100%" };
    const bar = svg("rect", { class: `bar ${span.tone}`, ...place }, svg("title", {}, words(span)));
    const isRoomy = span.ms / end > words(span).length / 80;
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

/** @type {(receipt: Receipt, gateway: Span[], engine: Span[]) => Child} */
function comparison(receipt, gateway, engine) {
  /** @type {(spans: Span[], labels: string[]) => Figure} */
  const length = (spans, labels) => {
    const own = spans.filter((span) => labels.includes(span.label));
    return own.length > 0 ? own.reduce((sum, span) => sum + span.ms, 0) : null;
  };
  const phase = (/** @type {string} */ label) => ({
    label: label === "Long gap" ? "Of that, long gaps" : label,
    // The engine's decode includes the long gaps, so the gateway's must too.
    ours: length(gateway, label === "Decode" ? [label, "Long gap"] : [label]),
    its: length(engine, [label]),
  });
  const rows = [
    ...[...new Set([...gateway, ...engine].map((span) => span.label))].map(phase),
    { label: "Each token", ours: receipt.latency.itl_ms.mean, its: receipt.engine.itl_ms },
    { label: "Total", ours: receipt.latency.total_ms, its: null },
  ];
  /** @type {(row: {ours: Figure, its: Figure}) => Child} */
  const difference = ({ ours, its }) => {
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
      ["Difference", difference, "number"],
    ],
  );
}
