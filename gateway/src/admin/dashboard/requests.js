// The list of receipts, and its filters.

import { all, currency, get, isOperator, ownTenants } from "./api.js";
import { h, submitted } from "./dom.js";
import { count, duration, money, when } from "./format.js";
import { badge, card, choice, empty, field, heading, name, pager, table } from "./parts.js";
import { tenantAndModel } from "./parts.js";
import { receipt } from "./receipt.js";
import { filter, href } from "./route.js";

const FILTERS = ["tenant", "model", "upstream", "outcome", "end_user", "key_id", "min_ttft_ms"];
const OUTCOMES = ["ok", "cancelled", "failed", "rejected", "interrupted"];
const PAGE_SIZE = 50;

/** @type {Page} */
export async function requests(query) {
  const own = Object.keys(ownTenants());
  // Only an operator may ask about all tenants at once.
  if (!isOperator() && !query.get("tenant")) query.set("tenant", own[0]);
  const filters = Object.fromEntries(FILTERS.map((name) => [name, query.get(name)]));
  const [id, after] = [query.get("id"), query.get("after")];
  const link = (/** @type {Query} */ more) => href("requests", { ...filters, ...more });
  if (id) return receipt(id, link({ after }));

  /** @type {[List<Receipt>, List<Tenant>, Upstream[], string]} */
  const [page, tenants, upstreams, unit] = await Promise.all([
    get("requests", { ...filters, after, limit: PAGE_SIZE }),
    isOperator() ? get("tenants", { limit: 1000 }) : { data: own.map((name) => ({ name })) },
    isOperator() ? all("upstreams") : [],
    currency(),
  ]);
  const isFiltered = Object.values(filters).some(Boolean);
  const clear = isFiltered && h("a", { class: "button", href: href("requests") }, "Clear filters");
  const nothing = isFiltered
    ? empty("No request matches", "Try fewer filters. A refused request has no receipt.")
    : empty("No requests yet", "Every request gets a receipt, which appears here when it ends.");
  const rows = list(page.data, unit, (id) => link({ after, id }));
  return [
    heading("Requests", "Open one to see where its time went.", finder(), clear),
    form(query, tenants.data, upstreams),
    page.data.length > 0 ? card("Receipts", "Newest first", rows) : nothing,
    pager(after && link({}), page.next && link({ after: page.next })),
  ];
}

/** @type {() => Child} */
function finder() {
  const onsubmit = (/** @type {Event} */ event) => {
    location.hash = href("requests", { id: submitted(event).id.trim() });
  };
  const box = { name: "id", "aria-label": "Request id", placeholder: "Open a request by its id" };
  return h("form", { class: "finder", onsubmit }, h("input", { ...box, autocomplete: "off" }));
}

/** @type {(query: URLSearchParams, tenants: Tenant[], upstreams: Upstream[]) => Child} */
function form(query, tenants, upstreams) {
  const apply = (/** @type {Event} */ event) => filter("requests", submitted(event));
  /** @type {(label: string, name: string, more?: Attributes) => Child} */
  const typed = (label, name, more) =>
    field(label, h("input", { name, value: query.get(name), placeholder: "Any", ...more }));
  return h(
    "form",
    { class: "filters", autocomplete: "off", onchange: apply, onsubmit: apply },
    tenantAndModel(tenants, upstreams, query),
    choice(
      "Engine",
      "upstream",
      upstreams.map((it) => it.name),
      query,
    ),
    choice("Outcome", "outcome", OUTCOMES, query),
    typed("End user", "end_user"),
    typed("Key id", "key_id"),
    typed("TTFT at least (ms)", "min_ttft_ms", { type: "number", min: 0, step: "any" }),
  );
}

/** @type {(receipts: Receipt[], currency: string, link: (id: string) => string) => Child} */
function list(receipts, currency, link) {
  /** @type {(it: Receipt, side: "input" | "output") => Child} */
  const tokens = ({ tokens }, side) =>
    tokens[side] === null ? null : [tokens.source === "estimated" && "≈ ", count(tokens[side])];
  return table(
    receipts,
    [
      ["Time", (it) => h("a", { class: "whole-row", href: link(it.id) }, when(it.started_at))],
      ["Outcome", (it) => badge(it.outcome)],
      ["Tenant", (it) => name(it.tenant)],
      ["End user", (it) => name(it.end_user), "minor"],
      ["Model", (it) => name(it.model), "minor"],
      ["Engine", (it) => name(it.upstream), "minor"],
      ["Input", (it) => tokens(it, "input"), "number minor"],
      ["Output", (it) => tokens(it, "output"), "number minor"],
      ["TTFT", (it) => duration(it.latency.ttft_ms), "number"],
      ["ITL", (it) => duration(it.latency.itl_ms.mean), "number minor"],
      ["Total", (it) => duration(it.latency.total_ms), "number minor"],
      [`Cost, ${currency}`, (it) => money(it.cost, ""), "number minor"],
    ],
    (it) => it.id,
  );
}
