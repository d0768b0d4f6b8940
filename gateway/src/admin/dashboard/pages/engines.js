// Each upstream: its state, its controls, what it says of itself, and what the ledger has measured of it.

import { drain, reload, resume, runBenchmark } from "../forms/operating.js";
import { isAdmin } from "../lib/caller.js";
import { h } from "../lib/dom.js";
import { capitalised, count, duration, percent, spaced, speed, when } from "../lib/format.js";
import { periodOf } from "../lib/period.js";
import { LAST_DAY, readReport } from "../lib/reports.js";
import { read } from "../lib/resources.js";
import { href } from "../lib/route.js";
import { filters, periodFilter, searchFilter, within } from "../ui/filters.js";
import { modelNotices } from "../ui/health.js";
import { requestLink } from "../ui/links.js";
import { localPage } from "../ui/pager.js";
import {
  badge,
  button,
  card,
  code,
  empty,
  heading,
  joined,
  link,
  loaded,
  name,
  note,
  notice,
} from "../ui/parts.js";
import { remarked, table } from "../ui/table.js";
import { selfReport, strip } from "../ui/telemetry.js";
import { firstTokenText, unansweredRemark } from "../ui/waits.js";

/** @import { Format } from "../lib/format.js" */

const MAX_MODELS_SHOWN = 20;

/** @type {Record<string, [tone: string, meaning: string]>} */
const STATES = {
  down: ["bad", "It gets no requests until it passes a check."],
  ejected: ["warn", "Requests failed in a row, so it is used only if there is nothing better."],
  rate_limited: ["warn", "It asked for a pause, so it is used only if there is nothing better."],
  drained: ["idle", "It gets no new requests until it is resumed."],
};

/** @type {Page} */
export function engines(query) {
  const period = periodOf(query, LAST_DAY);
  const search = query.get("search")?.toLowerCase() ?? "";
  const upstreams = read("upstreams_list", { limit: 1000 });
  const models = read("upstreams_models");
  const envelope = readReport("performance_envelope", {}, period);
  const replica = isAdmin() ? read("cluster_read").data?.replica : null;
  const matches = (/** @type {string} */ text) => text.toLowerCase().includes(search);
  const cards = (/** @type {List<Upstream>} */ { data: all }) => {
    if (all.length === 0)
      return empty("No engines", "Add an upstream to the configuration, and reload.");
    const { rows, links } = localPage(
      all.filter((upstream) => [upstream.name, ...upstream.models].some(matches)),
    );
    const fromLedger = (/** @type {Upstream} */ upstream) =>
      envelope &&
      loaded(envelope, "What Tacho has measured", (found) => measured(found, upstream.name));
    return [
      rows.map((upstream) => engine(upstream, all, fromLedger(upstream))),
      rows.length < all.length && links,
    ];
  };
  return [
    heading(
      "Engines",
      "Only what an engine really reports is shown.",
      isAdmin() && button("Reload the configuration", () => reload(replica)),
    ),
    filters(searchFilter("Search", "An engine or a model"), periodFilter(period)),
    within(period, () => null),
    loaded(models, "The models", ({ data }) => [
      modelNotices(data),
      modelsCard(
        data.filter((model) => matches(model.name)),
        upstreams.data?.data ?? [],
      ),
    ]),
    loaded(upstreams, "The engines", cards),
  ];
}

/** @type {(models: Model[], upstreams: Upstream[]) => Child} */
function modelsCard(models, upstreams) {
  const state = (/** @type {Model} */ { in_service: isServed, served_by_fallback: fallback }) =>
    remarked(
      badge(isServed ? "in_service" : fallback ? "on_fallback" : "out_of_service"),
      name(fallback),
    );
  const serving = (/** @type {Model} */ model) =>
    joined(
      upstreams
        .filter((upstream) => upstream.models.includes(model.name))
        .map((upstream) => `${upstream.name} (${spaced(upstream.state)})`),
      ", ",
    );
  const shown = models
    .toSorted((a, b) => Number(a.in_service) - Number(b.in_service))
    .slice(0, MAX_MODELS_SHOWN);
  const more =
    shown.length < models.length &&
    `${count(shown.length)} of ${count(models.length)}, those with no engine first. Search finds the others.`;
  const rows = table(
    shown,
    [
      ["Model", (model) => name(model.name)],
      ["State", state],
      ["Engines", serving, "prose"],
    ],
    (model) => model.name,
  );
  return shown.length > 0 && card("Models", more, rows);
}

/** @type {(upstream: Upstream, all: Upstream[], fromLedger: Child) => Child} */
function engine(upstream, all, fromLedger) {
  const { telemetry, kind, url, external, state } = upstream;
  const about = joined([
    kind,
    url,
    upstream.model_state && `model ${upstream.model_state}`,
    external && "external",
    state === "up" && `up since ${when(upstream.since)}`,
  ]);
  const title = h("h2", {}, name(upstream.name), badge(state));
  const age = telemetry?.at ? ` Its figures are as of ${when(telemetry.at)}.` : "";
  const links = [
    link(href("requests", { upstream: upstream.name }), "Its requests"),
    link(href("requests", { upstream: upstream.name, outcome: "failed" }), "Its failures"),
  ];
  return h(
    "section",
    { class: "card engine", "aria-label": upstream.name, "data-key": `engine ${upstream.name}` },
    h(
      "header",
      {},
      h("div", {}, title, note(about)),
      h("div", { class: "actions" }, links, controls(upstream, all)),
    ),
    stateNotice(upstream),
    lastError(upstream),
    telemetry?.error && state !== "down" && notice("warn", telemetry.error, age),
    strip(upstream),
    telemetry ? selfReport(telemetry) : note(silence(upstream)),
    fromLedger,
  );
}

/** @type {(upstream: Upstream, all: Upstream[]) => Child} */
function controls(upstream, all) {
  if (!isAdmin()) return null;
  const others = all.filter(
    (other) => other !== upstream && !["down", "drained"].includes(other.state),
  );
  const stranded = upstream.models.filter(
    (model) => !others.some((other) => other.models.includes(model)),
  );
  return [
    button("Benchmark", () => runBenchmark(upstream), "small", upstream.name),
    upstream.state === "drained"
      ? button("Resume", () => resume(upstream), "small", upstream.name)
      : button("Drain", () => drain(upstream, stranded), "small", upstream.name),
  ];
}

/** @type {(upstream: Upstream) => Child} */
function stateNotice({ name: target, state, since, cause }) {
  if (!(state in STATES)) return null;
  const [tone, meaning] = STATES[state];
  // A drain outlasts a restart, so the audit trail knows its time better than this process does.
  const [entry] =
    state === "drained"
      ? (read("activity_audit", { target, action: "upstream.drain", limit: 1 }).data?.data ?? [])
      : [];
  const lead = `${capitalised(spaced(state))} since ${when(entry?.at ?? since)}`;
  return notice(
    tone,
    h("strong", {}, lead, entry && [", by ", name(entry.actor)], ". "),
    cause && `${cause} `,
    meaning,
  );
}

/** @type {(upstream: Upstream) => Child} */
function lastError({ last_error: error }) {
  if (!error) return null;
  const answer = code(error.status ? `${error.code}, HTTP ${error.status}` : error.code);
  const text = [
    h("strong", {}, `Its last error, at ${when(error.at)}: `),
    `${error.message} `,
    answer,
    " ",
    requestLink(error.request_id, "See the request"),
  ];
  return h("p", { class: "notice idle", "data-key": "last error" }, text);
}

/** @type {(upstream: Upstream) => string} */
function silence({ kind, external }) {
  if (external) return "An external upstream is not asked for metrics.";
  return `No metrics have been read from this engine.${kind === "llama.cpp" ? " llama.cpp needs --metrics." : ""}`;
}

/** @type {(envelope: Replies["performance_envelope"], upstream: string) => Child} */
function measured({ data, truncated }, upstream) {
  const rows = data.filter((row) => row.upstream === upstream);
  if (rows.length === 0) return null;
  /** @type {(spread: Spread | null | undefined, format: Format) => Child} */
  const range = (spread, format) =>
    spread && remarked(format(spread.p50), `${format(spread.p5)} to ${format(spread.p95)}`);
  const decode = (/** @type {Method} */ method) => (/** @type {Envelope} */ row) =>
    range(row.decode.find((each) => each.method === method)?.tokens_per_second, speed);
  const firstToken = (/** @type {Envelope} */ row) =>
    remarked(
      firstTokenText(row, "p50"),
      joined([`p95 ${firstTokenText(row, "p95")}`, unansweredRemark(row)]),
    );
  return h(
    "div",
    { "data-key": "measured" },
    h("h3", {}, "Measured through Tacho"),
    note(`The receipts of ${truncated ? "a part of " : ""}the period: the median, then p5 to p95.`),
    table(rows, [
      ["Model", (row) => name(row.model)],
      [
        "Requests",
        (row) =>
          remarked(count(row.requests), row.cancelled > 0 && `${count(row.cancelled)} cancelled`),
        "number",
      ],
      ["Decode", decode("timings"), "number"],
      ["Output over the whole call", decode("usage_wall"), "number"],
      ["Prefill", (row) => range(row.prefill?.tokens_per_second, speed), "number"],
      ["First token", firstToken, "number"],
      ["Each token", (row) => range(row.itl_ms, duration), "number"],
      ["Drafts accepted", (row) => range(row.draft_acceptance, percent), "number"],
      ["Prefix reuse", (row) => percent(row.prefix_reuse), "number"],
    ]),
  );
}
