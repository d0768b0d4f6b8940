// Limits, and how a tenant, a key or an end user stands against them.

import { caller } from "../lib/caller.js";
import { h } from "../lib/dom.js";
import { count, dayAndClock, exactMoney, money, percent, when } from "../lib/format.js";
import { meter } from "./charts.js";
import { requestLink } from "./links.js";
import { facts, joined, name, note, notice } from "./parts.js";

export const BUDGET_PERIODS = { day: "Daily", week: "Weekly", month: "Monthly", total: "Lifetime" };

const NO_COUNTERS = "What is spent cannot be read now, since the counters cannot be reached.";

/** @type {(budget: Budget) => string} */
export function budgetInWords({ tokens, cost, per, enforce }) {
  const size = typeof cost === "string" ? exactMoney(cost) : `${count(tokens)} tokens`;
  return `${size} ${per === "total" ? "in all" : `a ${per}`}${enforce === false ? " (warns only)" : ""}`;
}

/** @type {(limits: Limits) => string[]} */
function ratesInWords({ requests_per_minute: requests, tokens_per_minute: tokens, concurrency }) {
  return [
    requests && `${count(requests)} requests a minute`,
    tokens && `${count(tokens)} tokens a minute`,
    concurrency && `${count(concurrency)} at once`,
  ].flatMap((words) => words || []);
}

/** @type {(limits: Limits) => string} */
function limitsInWords(limits) {
  return [...(limits.budgets ?? []).map(budgetInWords), ...ratesInWords(limits)].join(", ");
}

/**
 * For a row of a list: the budgets as meters, and the rest in a line.
 * @type {(limits: Limits, status: Status | undefined) => Child}
 */
export function limitsInBrief(limits, status) {
  const quota = status?.quota;
  const parts = [
    quota ? ratesInWords(limits).join(", ") : limitsInWords(limits),
    limits.per_end_user && "limits for each end user",
    limits.per_model && "limits by model",
    limits.per_tag && "limits by tag",
  ];
  const rest = joined(parts);
  const refusal = status?.budget_refusal;
  const content = [
    refusal &&
      h(
        "p",
        { class: "bad alarm" },
        requestLink(refusal.id, `Refused for budget at ${when(refusal.at)}`),
      ),
    quota && quota.budgets.length > 0 && budgets(quota.budgets),
    rest && note(rest),
  ];
  return content.some(Boolean) ? content : note("No limits of its own");
}

/** @type {(status: Status | null | undefined) => Child} */
export function refusalNotice(status) {
  const refusal = status?.budget_refusal;
  if (!refusal) return null;
  const lead = h("strong", {}, `Refused for budget at ${when(refusal.at)}.`);
  return notice("bad", lead, ` ${refusal.message} `, requestLink(refusal.id, "See the request"));
}

/**
 * Every limit, with what is left of it. `limits` is null where the caller may not read them.
 * @type {(limits: Limits | null, status: Status) => Child}
 */
export function limitsInFull(limits, { quota }) {
  /** @type {(title: Child, own: Limits | null | undefined, standing: Standing | null | undefined) => Child} */
  const part = (title, own, standing) => {
    const content = standing ? remaining(standing) : own && limitsInWords(own);
    return content && h("div", { class: "part" }, title && h("h3", {}, title), content);
  };
  /** @type {(kind: "per_model" | "per_tag", noun: string) => Child[]} */
  const named = (kind, noun) =>
    Object.entries(limits?.[kind] ?? {}).map(([key, own]) =>
      part([`For the ${noun} `, name(key)], own, quota?.[kind]?.[key]),
    );
  const parts = [
    part(null, limits, quota),
    limits?.per_end_user && part("For each end user", limits.per_end_user, quota?.per_end_user),
    ...named("per_model", "model"),
    ...named("per_tag", "tag"),
  ];
  if (!quota) return [notice("warn", NO_COUNTERS), parts];
  return parts.some(Boolean) ? parts : note("No limits of its own.");
}

/** @type {(standing: Standing) => Child} */
function remaining(standing) {
  const { requests_per_minute: requests, tokens_per_minute: tokens, concurrency } = standing;
  const rates = facts([
    ["Requests a minute", count(requests?.limit), `${count(requests?.remaining)} left`],
    ["Tokens a minute", count(tokens?.limit), `${count(tokens?.remaining)} left`],
    ["Requests at once", count(concurrency?.limit), `${count(concurrency?.running)} running`],
  ]);
  const meters = standing.budgets.length > 0 && budgets(standing.budgets);
  return (meters || rates) && [meters, rates];
}

/** @type {(standings: BudgetStanding[]) => Child} */
function budgets(standings) {
  return h("div", { class: "budgets" }, standings.map(budget));
}

/** @type {(standing: BudgetStanding) => Child} */
function budget(standing) {
  const { tokens, cost, per, spent, held, remaining, enforce, resets_at: resetsAt } = standing;
  const isMoney = typeof cost === "string";
  const limit = Number(cost ?? tokens);
  const share = limit > 0 ? Number(spent) / limit : 1;
  const hasWarned = share >= (standing.warn_at ?? caller.warn_at);
  // An enforced budget stops a little short of its end, since the next prompt no longer fits.
  const isSpent = share >= 1 || (standing.is_refusing && hasWarned);
  /** @type {(value: string | number) => string | null} */
  const size = (value) => (isMoney ? money(String(value), "") : count(Number(value)));
  const amounts = `${size(spent)} of ${isMoney ? exactMoney(cost) : `${count(limit)} tokens`}`;
  const terms = [
    BUDGET_PERIODS[per],
    `${size(remaining)} left`,
    Number(held) > 0 && `${size(held)} held`,
    standing.count_cached === false && "cached input is free",
    enforce === false && "warns only",
    hasWarned && !isSpent && "past its warning",
    resetsAt && `resets ${dayAndClock(resetsAt)}`,
  ];
  return h(
    "div",
    { class: "budget" },
    h("p", {}, h("span", {}, amounts), h("strong", {}, percent(share))),
    meter(
      amounts,
      share,
      isSpent ? "bad" : hasWarned ? "warn" : "first",
      limit > 0 ? Number(held) / limit : 0,
    ),
    h("small", {}, joined(terms)),
  );
}
