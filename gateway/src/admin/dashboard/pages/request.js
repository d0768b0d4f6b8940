// One request in full, whether it has ended, is running or was refused.

import { stopRequest } from "../forms/operating.js";
import { administers, isOperator } from "../lib/caller.js";
import { h } from "../lib/dom.js";
import {
  capitalised,
  count,
  duration,
  exactMoney,
  instant,
  quantity,
  spaced,
} from "../lib/format.js";
import { lastList } from "../lib/places.js";
import { SETTLED_INTERVAL_MS, read } from "../lib/resources.js";
import { href } from "../lib/route.js";
import { receiptTokens } from "../ui/amounts.js";
import { endUserLink, keyLink, requestLink, tenantLink } from "../ui/links.js";
import {
  back,
  badge,
  blank,
  button,
  card,
  chips,
  code,
  empty,
  facts,
  heading,
  joined,
  link,
  loaded,
  name,
  notice,
  pair,
} from "../ui/parts.js";
import { readExplanation, receiptTiles, runningTiles } from "../ui/receipts.js";
import { remarked, table } from "../ui/table.js";
import { timeline } from "../ui/timeline.js";

const RUNNING_INTERVAL_MS = 1000;

/** @type {(id: string) => Child} */
export function request(id) {
  const explanation = readExplanation(id, RUNNING_INTERVAL_MS);
  const { data, error } = explanation;
  const way = back("Requests", lastList("requests"));
  if (error?.status === 404) {
    const advice =
      "It is not running, and has no receipt that you may see. A refusal is known only while it is among the latest 1,000, and until a restart.";
    return [way, heading("Request", code(id)), empty("No request with this id is known", advice)];
  }
  if (data?.running)
    return [way, whileRunning(data.running), loaded(explanation, "The explanation", sentences)];
  if (data?.refusal) return [back("Refusals", lastList("refusals")), refused(data.refusal)];
  if (!data && !error)
    return [way, heading("Request", code(id)), loaded(explanation, "The request", () => null)];
  const receipt = read("requests_read", { id }, { intervalMs: SETTLED_INTERVAL_MS });
  const title = receipt.data ? ["Receipt", badge(receipt.data.outcome)] : "Request";
  return [
    way,
    heading(title, joined([code(id), receipt.data && instant(receipt.data.started_at)])),
    loaded(receipt, "The receipt", (found) =>
      ended(found, loaded(explanation, "The explanation", sentences)),
    ),
  ];
}

/** @type {(request: Running | Refusal | Receipt) => Fact[]} */
function callerFacts({ tenant, key_id: keyId, end_user: endUser, model }) {
  return [
    ["Tenant", tenantLink(tenant)],
    ["Key", keyLink(tenant, keyId)],
    ["End user", endUserLink(tenant, endUser)],
    ["Model", name(model)],
  ];
}

/** @type {(request: Running) => Child} */
function whileRunning(request) {
  const stop = administers(request.tenant) && button("Stop", () => stopRequest(request), "danger");
  const rows = facts([...callerFacts(request), ["Route", code(request.route)]]);
  return [
    heading(
      ["Request", badge("running")],
      joined([code(request.id), instant(request.started_at)]),
      stop,
    ),
    runningTiles(request),
    card("Request", null, rows),
  ];
}

/** @type {(refusal: Refusal) => Child} */
function refused(refusal) {
  const rows = facts([
    ...callerFacts(refusal),
    ["Route", code(refusal.route)],
    ["Answer", code(`${refusal.status} ${refusal.code}`)],
  ]);
  return [
    heading(["Request", badge("refused")], joined([code(refusal.id), instant(refusal.at)])),
    notice("bad", refusal.message ?? "Its path is not a route."),
    card("Request", "It has no receipt, and nothing was charged.", rows),
  ];
}

/** @type {(receipt: Receipt, explanation: Child) => Child} */
function ended(receipt, explanation) {
  const { error } = receipt;
  const answer = error?.upstream_status ? `. The engine answered ${error.upstream_status}.` : ".";
  return [
    error && notice("bad", "It ended with ", code(error.code), answer),
    receiptTiles(receipt),
    timeline(receipt),
    explanation,
    pair("facts", requestCard(receipt), tokensCard(receipt)),
    receipt.lines.length > 0 && costCard(receipt),
    receipt.attempts.length > 0 && attemptsCard(receipt),
  ];
}

/**
 * The ids of other requests in a sentence lead to them.
 * @type {(explanation: Explanation) => Child}
 */
function sentences(explanation) {
  const linked = (/** @type {string} */ text) =>
    text
      .split(/(req_[0-9a-f]{32})/)
      .map((part, index) => (index % 2 === 1 ? requestLink(part) : part));
  const sentence = (/** @type {Sentence} */ { text, inference }) =>
    h("dd", {}, linked(text), inference && [" ", h("span", { class: "chip" }, "inferred")]);
  const topics = [...Map.groupBy(explanation.sentences, ({ topic }) => topic)].map(([topic, own]) =>
    h("div", {}, h("dt", {}, capitalised(topic)), own.map(sentence)),
  );
  return card("What happened", null, h("dl", { class: "sentences" }, topics));
}

/** @type {(receipt: Receipt) => Child} */
function requestCard(receipt) {
  const { tenant, session } = receipt;
  const rows = facts([
    ...callerFacts(receipt),
    ["Served as", receipt.served_model !== receipt.model && name(receipt.served_model)],
    [
      "Session",
      session &&
        link(href("requests", { tenant: isOperator() ? null : tenant, session }), name(session)),
    ],
    ["Previous turn", receipt.cache?.previous && requestLink(receipt.cache.previous)],
    ["Tags", chips(Object.entries(receipt.tags).map(([tag, value]) => `${tag}=${value}`))],
    ["Trace", code(receipt.trace_id)],
    ["Route", code(receipt.route), receipt.stream ? "streamed" : "blocking"],
    ["Status", count(receipt.status)],
  ]);
  return card("Request", null, rows);
}

/** @type {(receipt: Receipt) => Child} */
function tokensCard(receipt) {
  const { tokens, engine, flags } = receipt;
  const rows = facts([
    ["Input", receiptTokens(receipt, "input")],
    ["Read from the cache", count(tokens.cached_input) ?? (tokens.input !== null && "Unknown")],
    ["Written to the cache", count(tokens.cache_write)],
    ["Output", receiptTokens(receipt, "output")],
    ["Reasoning", count(tokens.reasoning)],
    ["Drafted", count(engine.draft_tokens)],
    ["Drafts accepted", count(engine.draft_accepted)],
    ["Source of the counts", code(tokens.source)],
    ["Flags", chips(flags)],
  ]);
  return card("Tokens", null, rows || blank("No tokens were counted."));
}

/** @type {(receipt: Receipt) => Child} */
function costCard(receipt) {
  const rows = table(receipt.lines, [
    ["Unit", (line) => remarked(spaced(line.unit), line.unpriced && "no rate of its own")],
    ["Model", (line) => name(line.model)],
    ["Quantity", (line) => quantity(line.quantity), "number"],
    ["Rate", (line) => exactMoney(line.rate), "number"],
    ["Cost", (line) => line.rate !== null && exactMoney(line.cost), "number"],
  ]);
  const sources = {
    catalog: "Priced by the catalogue",
    config: "Priced by the configuration",
    none: "No price",
  };
  const notes = [
    sources[receipt.price_source ?? "none"],
    "tokens and characters by the million",
    receipt.service_tier && `tier ${receipt.service_tier}`,
    receipt.provider_cost && `the provider charged ${exactMoney(receipt.provider_cost, "USD")}`,
  ];
  return card("Cost", notes.filter(Boolean).join(" · "), rows);
}

/** @type {(receipt: Receipt) => Child} */
function attemptsCard({ attempts }) {
  const rows = table(attempts, [
    ["Engine", (attempt) => name(attempt.upstream)],
    ["Why it went there", (attempt) => spaced(attempt.reason)],
    ["Error", (attempt) => code(attempt.error)],
    ["Status", (attempt) => count(attempt.status), "number"],
    ["Began after", (attempt) => duration(attempt.start_ms), "number"],
    ["Took", (attempt) => duration(attempt.ms), "number"],
  ]);
  return card("Attempts", null, rows);
}
