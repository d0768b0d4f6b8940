// Tenants, and their usage against their budgets.

import { all, call, currency, get, isOperator } from "./api.js";
import { PERIODS, budgets, budgetsOf } from "./budgets.js";
import { ask } from "./dialog.js";
import { h } from "./dom.js";
import { endUsersCard } from "./end-users.js";
import { count, money } from "./format.js";
import { keysCard } from "./keys.js";
import { back, button, card, empty, facts, field, heading } from "./parts.js";
import { name, pager, select, table, tiles } from "./parts.js";
import { href } from "./route.js";

const PAGE_SIZE = 25;
export const USAGE_DAYS = 30;

/** @type {(tenant: string) => string} */
export const tenantPath = (tenant) => `tenants/${encodeURIComponent(tenant)}`;

/** @type {(query: Query) => Promise<Usage[]>} */
export function recentUsage(query) {
  const from = new Date(Date.now() - USAGE_DAYS * 86_400_000).toISOString();
  return all("usage", { ...query, from });
}

/** @type {Page} */
export function tenants(query) {
  const chosen = query.get("name");
  return chosen ? one(chosen, query.get("search")) : list(query.get("after"));
}

/** @type {(after: string | null) => Promise<Child>} */
async function list(after) {
  /** @type {[List<Tenant>, string]} */
  const [page, unit] = await Promise.all([get("tenants", { after, limit: PAGE_SIZE }), currency()]);
  // Only an operator may ask about all tenants at once.
  const asked = isOperator() ? [null] : page.data.map((tenant) => tenant.name);
  const usage = (
    await Promise.all(asked.map((tenant) => recentUsage({ tenant, group_by: "tenant" })))
  ).flat();
  const rows = await Promise.all(
    page.data.map(async (tenant) => ({
      name: tenant.name,
      used: usage.find((row) => row.tenant === tenant.name),
      standings: await budgetsOf(tenantPath(tenant.name), tenant),
    })),
  );
  const create = isOperator() && button("New tenant", () => createTenant(unit), "primary");
  const about = "A tenant is whoever is billed, and owns keys.";
  if (rows.length === 0 && !after) {
    const advice = "Create one, then give it a key to call the gateway with.";
    return [heading("Tenants", about), empty("No tenants yet", advice, create)];
  }
  const grid = table(
    rows,
    [
      ["Tenant", (row) => h("a", { href: href("tenants", { name: row.name }) }, name(row.name))],
      ["Budgets", (row) => budgets(row.standings, unit), "wide"],
      ["Requests", (row) => count(row.used?.requests ?? 0), "number minor"],
      ["Tokens", (row) => count(row.used?.total_tokens ?? 0), "number minor"],
      ["Cost", (row) => money(row.used?.cost, unit), "number minor"],
    ],
    (row) => row.name,
  );
  return [
    heading("Tenants", about, create),
    card(
      "Usage and budgets",
      `Requests, tokens and cost are of the last ${USAGE_DAYS} days.`,
      grid,
    ),
    pager(after && href("tenants"), page.next && href("tenants", { after: page.next })),
  ];
}

/** @type {(chosen: string, search: string | null) => Promise<Child>} */
async function one(chosen, search) {
  /** @type {[Tenant, Standing, Usage[], Usage[], string]} */
  const [tenant, standing, [used], byKey, unit] = await Promise.all([
    get(tenantPath(chosen)),
    get(`${tenantPath(chosen)}/quota`),
    recentUsage({ tenant: chosen }),
    recentUsage({ tenant: chosen, group_by: "key" }),
    currency(),
  ]);
  const link = (/** @type {string} */ page, /** @type {string} */ text) =>
    h("a", { class: "button", href: href(page, { tenant: chosen }) }, text);
  const links = [isOperator() && link("overview", "Its traffic"), link("requests", "Its requests")];
  return [
    back("Tenants", href("tenants")),
    heading(name(tenant.name), `Usage in the last ${USAGE_DAYS} days.`, links),
    usageTiles(used, unit),
    h(
      "div",
      { class: "pair", "data-key": "limits" },
      card("Budgets", null, budgets(standing.budgets, unit)),
      card("Limits", null, limits(tenant, standing)),
    ),
    await keysCard(tenant.name, byKey, unit, null),
    await endUsersCard(tenant.name, tenantPath(chosen), search, unit),
  ];
}

/** @type {(used: Usage | undefined, currency: string) => Child} */
export function usageTiles(used, currency) {
  return tiles([
    ["Requests", count(used?.requests ?? 0)],
    ["Tokens", count(used?.total_tokens ?? 0)],
    ["Cost", money(used?.cost, currency)],
  ]);
}

/** @type {(tenant: Tenant, standing: Standing) => Child} */
function limits(tenant, { requests_per_minute: requests, tokens_per_minute: tokens, concurrency }) {
  return facts([
    ["Requests a minute", count(requests?.limit), `${count(requests?.remaining)} left`],
    ["Tokens a minute", count(tokens?.limit), `${count(tokens?.remaining)} left`],
    ["Requests at once", count(concurrency?.limit), `${count(concurrency?.running)} running`],
    ["Models", tenant.models ? tenant.models.join(", ") || "None" : "All"],
    ["External upstreams", tenant.allow_external ? "Allowed" : "Never"],
    ["Time zone", tenant.timezone],
  ]);
}

/** @type {(unit: string) => void} */
function createTenant(unit) {
  const amount = { name: "amount", type: "number", min: 0, step: "any", placeholder: "None" };
  ask({
    title: "New tenant",
    action: "Create tenant",
    content: [
      field("Name", h("input", { name: "name", required: true, autocomplete: "off" })),
      h(
        "div",
        { class: "row" },
        field("Budget", h("input", amount)),
        select("Unit", "unit", [
          ["tokens", "Tokens"],
          ["cost", unit || "Cost"],
        ]),
        select("Period", "per", Object.entries(PERIODS), "month"),
      ),
    ],
    async run({ name, amount, unit, per }) {
      const budget = unit === "cost" ? { cost: amount, per } : { tokens: Number(amount), per };
      await call("POST", "tenants", { name, limits: { budgets: amount ? [budget] : [] } });
      location.hash = href("tenants", { name });
    },
  });
}
