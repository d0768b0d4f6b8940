// What has been spent of each budget.

import { get } from "./api.js";
import { meter } from "./charts.js";
import { h } from "./dom.js";
import { count, dayAndClock, money, percent } from "./format.js";

export const PERIODS = { day: "Daily", week: "Weekly", month: "Monthly", total: "Lifetime" };

// The API does not tell the configuration's share, so this is its default.
const WARN_AT = 0.8;

/**
 * Asks only about an owner that has a budget, since each is a call of its own.
 * @type {(path: string, owner: Tenant | Key) => Promise<BudgetStanding[]>}
 */
export async function budgetsOf(path, owner) {
  return owner.limits.budgets?.length ? (await get(`${path}/quota`)).budgets : [];
}

/** @type {(standings: BudgetStanding[], currency: string) => Child} */
export function budgets(standings, currency) {
  if (standings.length === 0) return h("span", { class: "note" }, "No budget");
  return h(
    "div",
    { class: "budgets" },
    standings.map((it) => budget(it, currency)),
  );
}

/** @type {(standing: BudgetStanding, currency: string) => Child} */
function budget({ tokens, cost, per, spent, held, enforce, warn_at, resets_at }, currency) {
  const limit = Number(cost ?? tokens);
  const share = limit > 0 ? Number(spent) / limit : 1;
  const tone = share >= 1 ? "bad" : share >= (warn_at ?? WARN_AT) ? "warn" : "first";
  const amounts = cost
    ? `${money(String(spent), "")} of ${money(cost, currency)}`
    : `${count(Number(spent))} of ${count(limit)} tokens`;
  const terms = [
    PERIODS[per],
    enforce === false && "warns only",
    resets_at && `resets ${dayAndClock(resets_at)}`,
  ];
  return h(
    "div",
    { class: "budget" },
    h("p", {}, h("span", {}, amounts), h("strong", {}, percent(share))),
    meter(amounts, share, tone, limit > 0 ? Number(held) / limit : 0),
    h("small", {}, terms.filter(Boolean).join(" · ")),
  );
}
