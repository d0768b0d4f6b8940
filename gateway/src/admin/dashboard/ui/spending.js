// What a tenant or a key has used in the month that its budgets count.

import { count, dateAndClock } from "../lib/format.js";
import { amount, cost, costCell, estimatedRemark, tokens, unpricedRemark } from "./amounts.js";
import { tiles } from "./parts.js";

export const MONTH_NOTE =
  "Requests, tokens and cost are of this calendar month, in each tenant's zone.";
export const SPENT_NOTE =
  "As budgets count it, in the tenant's zone: with estimates, and with no cost for a model that has no price.";

/**
 * @template Row
 * @param {(row: Row) => Status | undefined} statusOf
 * @returns {Column<Row>[]}
 */
export function monthColumns(statusOf) {
  /** @type {(cell: (month: MonthUsage) => Child) => (row: Row) => Child} */
  const ofMonth = (cell) => (row) => {
    const month = statusOf(row)?.month;
    return month && cell(month);
  };
  return [
    ["Requests", ofMonth((month) => count(month.requests)), "number"],
    ["Tokens", ofMonth((month) => tokens(month.total_tokens, month.estimated_tokens)), "number"],
    ["Cost", ofMonth((month) => costCell(month, month.estimated_tokens > 0)), "number"],
  ];
}

/** @type {(status: Status | undefined) => Child} */
export function monthTiles(status) {
  const month = status?.month;
  if (!month) return null;
  return tiles([
    ["Cost this month", cost(month, month.estimated_tokens > 0), unpricedRemark(month)],
    [
      "Tokens this month",
      tokens(month.total_tokens, month.estimated_tokens),
      estimatedRemark(month.estimated_tokens),
    ],
    ["Requests this month", count(month.requests), `since ${dateAndClock(month.from)}`],
  ]);
}

/** @type {(person: EndUser) => Child} */
export function spentTiles({ spent }) {
  /** @type {(label: string, amounts: Amounts) => Fact} */
  const tile = (label, amounts) => [label, amount(amounts.cost), `${count(amounts.tokens)} tokens`];
  return tiles([
    tile("Today", spent.day),
    tile("This week", spent.week),
    tile("This month", spent.month),
    tile("In all", spent.total),
  ]);
}
