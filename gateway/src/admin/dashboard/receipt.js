// One receipt in full.

import { currency, get } from "./api.js";
import { h } from "./dom.js";
import { METHODS, count, duration, instant, money, speed } from "./format.js";
import { back, badge, card, facts, heading, name, notice, table, tiles } from "./parts.js";
import { timeline } from "./timeline.js";

/** @type {(id: string, listHref: string) => Promise<Child>} */
export async function receipt(id, listHref) {
  /** @type {[Receipt, string]} */
  const [it, unit] = await Promise.all([get(`requests/${encodeURIComponent(id)}`), currency()]);
  const { latency, error } = it;
  const source = latency.ttft_source && `by the ${latency.ttft_source}'s clock`;
  const tail = duration(latency.itl_ms.p99);
  const answer = error?.upstream_status ? `. The engine answered ${error.upstream_status}.` : ".";
  return [
    back("Requests", listHref),
    heading(["Receipt", badge(it.outcome)], [h("code", {}, it.id), ` · ${instant(it.started_at)}`]),
    error && notice("bad", "It ended with ", h("code", {}, error.code), answer),
    tiles([
      ["Time to first token", duration(latency.ttft_ms), source],
      ["Inter-token latency", duration(latency.itl_ms.mean), tail && `mean · p99 gap ${tail}`],
      ["Speed", speed(it.speed.tokens_per_second), it.speed.method && METHODS[it.speed.method]],
      ["Cost", money(it.cost, unit), it.cost === null && "no price"],
    ]),
    timeline(it),
    h("div", { class: "pair", "data-key": "facts" }, request(it), tokens(it)),
    it.lines.length > 0 && lines(it, unit),
    it.attempts.length > 0 && attempts(it),
  ];
}

/** @type {(receipt: Receipt) => Child} */
function request(it) {
  const tags = Object.entries(it.tags).map(([tag, value]) => `${tag}=${value}`);
  const rows = facts([
    ["Tenant", name(it.tenant)],
    ["Key", h("code", {}, it.key_id)],
    ["End user", name(it.end_user)],
    ["Session", name(it.session)],
    ["Tags", chips(tags)],
    ["Trace", it.trace_id && h("code", {}, it.trace_id)],
    ["Model", name(it.model)],
    ["Served as", it.served_model !== it.model && name(it.served_model)],
    ["Route", h("code", {}, it.route), it.stream ? "streamed" : "blocking"],
    ["Status", count(it.status)],
  ]);
  return card("Request", null, rows);
}

/** @type {(receipt: Receipt) => Child} */
function tokens({ tokens, engine, flags }) {
  const rows = facts([
    ["Input", count(tokens.input)],
    ["Read from the cache", count(tokens.cached_input)],
    ["Written to the cache", count(tokens.cache_write)],
    ["Output", count(tokens.output)],
    ["Reasoning", count(tokens.reasoning)],
    ["Drafted", count(engine.draft_tokens)],
    ["Drafts accepted", count(engine.draft_accepted)],
    ["Source of the counts", tokens.source && h("code", {}, tokens.source)],
    ["Flags", chips(flags)],
  ]);
  return card("Tokens", null, rows || h("p", { class: "blank" }, "No tokens were counted."));
}

/** @type {(receipt: Receipt, currency: string) => Child} */
function lines(receipt, currency) {
  const rows = table(receipt.lines, [
    ["Unit", (line) => [h("code", {}, line.unit), line.unpriced && " no rate of its own"]],
    ["Model", (line) => name(line.model ?? receipt.served_model), "minor"],
    ["Quantity", (line) => line.quantity.toLocaleString(), "number"],
    ["Rate", (line) => line.rate, "number"],
    ["Cost", (line) => money(line.cost, currency), "number"],
  ]);
  const notes = [
    { catalog: "Priced by the catalogue", config: "Priced by the configuration", none: "No price" }[
      receipt.price_source ?? "none"
    ],
    receipt.service_tier && `tier ${receipt.service_tier}`,
    receipt.provider_cost && `the provider charged ${money(receipt.provider_cost, "USD")}`,
  ];
  return card("Cost", notes.filter(Boolean).join(" · "), rows);
}

/** @type {(texts: string[]) => Child} */
function chips(texts) {
  return texts.length > 0 && texts.map((text) => h("bdi", { class: "chip" }, text));
}

/** @type {(receipt: Receipt) => Child} */
function attempts(it) {
  const rows = table(it.attempts, [
    ["Engine", (attempt) => name(attempt.upstream)],
    ["Why it went there", (attempt) => h("code", {}, attempt.reason)],
    ["Error", (attempt) => attempt.error && h("code", {}, attempt.error)],
    ["Status", (attempt) => count(attempt.status), "number"],
    ["Took", (attempt) => duration(attempt.ms), "number"],
  ]);
  return card("Attempts", null, rows);
}
