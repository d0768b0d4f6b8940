// Each upstream: its state, what it says of itself, and what the ledger has measured of it.

import { all, get } from "./api.js";
import { h } from "./dom.js";
import { METHODS, count, duration, percent, speed, when } from "./format.js";
import { badge, card, empty, heading, name, notice, table } from "./parts.js";
import { href } from "./route.js";
import { selfReport, strip } from "./telemetry.js";

/** @import { Format } from "./format.js" */

/** @type {Page} */
export async function engines() {
  /** @type {[Upstream[], {truncated: boolean, data: Envelope[]}, List<Benchmark>]} */
  const [upstreams, envelope, benchmarks] = await Promise.all([
    all("upstreams"),
    get("envelope"),
    get("benchmarks", { limit: 5 }),
  ]);
  const period = envelope.truncated ? "the newest of the last 24 hours" : "the last 24 hours";
  const cards = upstreams.map((upstream) => {
    const own = envelope.data.filter((row) => row.upstream === upstream.name);
    return engine(upstream, own.length > 0 && measured(own, period));
  });
  return [
    heading("Engines", "Only what an engine really reports is shown."),
    cards.length > 0 ? cards : empty("No engines", "Add an upstream to the configuration."),
    benchmarks.data.length > 0 && benchmarksCard(benchmarks.data),
  ];
}

/** @type {(upstream: Upstream, fromLedger: Child) => Child} */
function engine(upstream, fromLedger) {
  const { telemetry, kind, url, external, models } = upstream;
  const about = [kind, url, external && "external", models.join(", ")].filter(Boolean).join(" · ");
  const title = h("h2", {}, name(upstream.name), badge(upstream.state));
  const link = h("a", { href: href("requests", { upstream: upstream.name }) }, "Its requests");
  const age = telemetry?.at ? ` Its figures are as of ${when(telemetry.at)}.` : "";
  return h(
    "section",
    { class: "card engine", "aria-label": upstream.name, "data-key": upstream.name },
    h("header", {}, h("div", {}, title, h("p", { class: "note" }, about)), link),
    upstream.cause && notice("bad", upstream.cause),
    telemetry?.error && notice("warn", telemetry.error, age),
    strip(upstream),
    telemetry ? selfReport(telemetry) : h("p", { class: "note" }, silence(kind)),
    fromLedger,
  );
}

/** @type {(kind: string | null) => string} */
function silence(kind) {
  const hint = kind === "llama.cpp" ? " llama.cpp needs --metrics." : "";
  return `No metrics have been read from this engine.${hint}`;
}

/** @type {(rows: Envelope[], period: string) => Child} */
function measured(rows, period) {
  /** @type {(spread: Spread | null | undefined, format: Format) => Child} */
  const spread = (it, format) =>
    it && [format(it.p50), h("small", {}, `${format(it.p5)} to ${format(it.p95)}`)];
  const decode = (/** @type {Method} */ method) => (/** @type {Envelope} */ row) =>
    spread(row.decode.find((it) => it.method === method)?.tokens_per_second, speed);
  return h(
    "div",
    { "data-key": "measured" },
    h("h3", {}, "Measured through Tacho"),
    h("p", { class: "note" }, `Receipts of ${period}: the median, then p5 to p95.`),
    table(rows, [
      ["Model", (row) => name(row.model)],
      ["Requests", (row) => count(row.requests), "number"],
      ["Decode", decode("timings"), "number"],
      ["Output over the whole call", decode("usage_wall"), "number"],
      ["Prefill", (row) => spread(row.prefill?.tokens_per_second, speed), "number"],
      ["TTFT", (row) => spread(row.ttft_ms, duration), "number"],
      ["ITL", (row) => spread(row.itl_ms, duration), "number"],
      ["Drafts accepted", (row) => spread(row.draft_acceptance, percent), "number"],
      ["Prefix reuse", (row) => percent(row.prefix_reuse), "number"],
    ]),
  );
}

/** @type {(runs: Benchmark[]) => Child} */
function benchmarksCard(runs) {
  const rows = table(runs, [
    ["Time", (run) => when(run.at)],
    ["Model", (run) => name(run.model)],
    ["Engine", (run) => name(run.upstream)],
    ["Method", (run) => run.method && METHODS[run.method]],
    ["Tokens", (run) => count(run.tokens), "number"],
    ["Speed", (run) => speed(run.tokens_per_second), "number"],
    ["TTFT", (run) => duration(run.ttft_ms), "number"],
    ["ITL", (run) => duration(run.itl_ms), "number"],
  ]);
  return card("Latest benchmarks", null, rows);
}
