// Traffic, errors and latency over time.

import { all, get } from "./api.js";
import { bars, legend, lines } from "./charts.js";
import { clusterNotices, replicasCard } from "./cluster.js";
import { h, submitted } from "./dom.js";
import { clock, compact, count, counted, dayAndClock, duration, percent } from "./format.js";
import { second, when } from "./format.js";
import { card, empty, heading, name, notice, select, table, tiles } from "./parts.js";
import { tenantAndModel } from "./parts.js";
import { filter, href } from "./route.js";

/** @import { Chart } from "./charts.js" */

const PERIODS = [
  ["15", "Last 15 minutes"],
  ["60", "Last hour"],
  ["360", "Last 6 hours"],
  ["1440", "Last 24 hours"],
  ["10080", "Last 7 days"],
];

/** @type {Page} */
export async function overview(query) {
  const [minutes] = PERIODS.find(([value]) => value === query.get("minutes")) ?? PERIODS[1];
  const [tenant, model] = [query.get("tenant"), query.get("model")];
  /** @type {[Traffic, List<Tenant>, Upstream[], List<Refusal>, Cluster]} */
  const [traffic, tenants, upstreams, refusals, cluster] = await Promise.all([
    get("traffic", { minutes, tenant, model }),
    get("tenants", { limit: 1000 }),
    all("upstreams"),
    get("refusals", { tenant, limit: 5 }),
    get("cluster"),
  ]);
  const apply = (/** @type {Event} */ event) => filter("overview", submitted(event));
  const filters = h(
    "form",
    { class: "filters", onchange: apply, onsubmit: apply },
    tenantAndModel(tenants.data, upstreams, query),
    select("Period", "minutes", PERIODS, minutes),
  );
  const since = Date.now() - Number(minutes) * 60_000;
  const refused = model ? [] : refusals.data.filter(({ at }) => Date.parse(at) >= since);
  return [
    heading("Overview", "Every figure comes from the receipts in the ledger.", filters),
    clusterNotices(cluster),
    outages(upstreams),
    traffic.truncated && notice("warn", "Only the newest receipts of this period were read."),
    traffic.total.requests > 0
      ? [totals(traffic.total), charts(traffic, Number(minutes))]
      : quiet(),
    refused.length > 0 && refusalsCard(refused),
    replicasCard(cluster),
  ];
}

/** @type {(upstreams: Upstream[]) => Child} */
function outages(upstreams) {
  const ill = upstreams.filter(({ state }) => state !== "up" && state !== "drained");
  const states = ill.map((it) => [name(it.name), ` is ${it.state.replace("_", " ")}. `]);
  return ill.length > 0 && notice("warn", states, h("a", { href: href("engines") }, "See engines"));
}

/** @type {() => Child} */
function quiet() {
  return empty(
    "No requests in this period",
    "Point an OpenAI client at the base URL that Tacho printed, and its traffic appears here.",
    h("a", { class: "button", href: href("tenants") }, "Get a key"),
  );
}

/** @type {(total: Point) => Child} */
function totals(total) {
  const { requests, errors, input_tokens: input, cached_tokens: cached } = total;
  const tail = (/** @type {Spread | null} */ it) => it && `median · p95 ${duration(it.p95)}`;
  return tiles([
    ["Requests", count(requests), `${count(total.cancelled)} cancelled`],
    ["Error rate", percent(errors / requests), counted(errors, "error")],
    ["Input tokens", compact(input), cached === null ? null : `${percent(cached / input)} cached`],
    ["Output tokens", compact(total.output_tokens)],
    ["Time to first token", duration(total.ttft_ms?.p50), tail(total.ttft_ms)],
    ["Inter-token latency", duration(total.itl_ms?.p50), tail(total.itl_ms)],
  ]);
}

/** @type {(traffic: Traffic, minutes: number) => Child} */
function charts({ data, step_seconds: seconds }, minutes) {
  const label = minutes > 1440 ? dayAndClock : seconds % 60 ? second : clock;
  const labels = data.map(({ at }) => label(at));
  const step = seconds % 60 ? `${seconds} s` : seconds > 60 ? `${seconds / 60} min` : "minute";
  /** @type {(label: string, tone: string, pick: (point: Point) => Figure) => Chart["series"][0]} */
  const series = (label, tone, pick) => ({ label, tone, values: data.map(pick) });
  /** @type {(draw: (chart: Chart) => Child, chart: Omit<Chart, "labels">) => Child} */
  const plot = (draw, chart) => card(chart.title, legend(chart.series), draw({ ...chart, labels }));
  /** @type {(title: string, figure: "ttft_ms" | "itl_ms") => Child} */
  const latency = (title, figure) => {
    if (!data.some((point) => point[figure])) {
      return card(title, null, h("p", { class: "blank" }, "No request in this period was timed."));
    }
    const median = series("Median", "first", (point) => point[figure]?.p50 ?? null);
    const tail = series("p95", "second", (point) => point[figure]?.p95 ?? null);
    return plot(lines, { title, series: [median, tail], format: duration });
  };
  const outcomes = [
    series("OK", "first", (point) => point.requests - point.errors - point.cancelled),
    series("Cancelled", "warn", (point) => point.cancelled),
    series("Errors", "bad", (point) => point.errors),
  ];
  const tokens = [
    series("Input", "second", (point) => point.input_tokens),
    series("Output", "first", (point) => point.output_tokens),
  ];
  return h(
    "div",
    { class: "pair", "data-key": "charts" },
    plot(bars, { title: `Requests per ${step}`, series: outcomes, format: compact }),
    plot(bars, { title: `Tokens per ${step}`, series: tokens, format: compact }),
    latency("Time to first token", "ttft_ms"),
    latency("Inter-token latency", "itl_ms"),
  );
}

/** @type {(refusals: Refusal[]) => Child} */
function refusalsCard(refusals) {
  const rows = table(refusals, [
    ["Time", (it) => when(it.at)],
    ["Tenant", (it) => name(it.tenant)],
    ["Answer", (it) => h("code", {}, `${it.status} ${it.code}`)],
    ["Why", (it) => it.message, "prose"],
  ]);
  return card("Latest refusals", "These have no receipt, and are not in the charts.", rows);
}
