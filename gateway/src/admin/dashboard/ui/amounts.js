// Tokens and money, each marked where it is an estimate or leaves something out.

import { h } from "../lib/dom.js";
import { count, counted, exactMoney, money, percent } from "../lib/format.js";
import { remarked } from "./table.js";

/** @typedef {{cost: string | null, unpriced_requests: number}} Priced */

/**
 * Rounded, with every place in its tooltip.
 * @type {(amount: string | null | undefined) => Child}
 */
export function amount(amount) {
  return typeof amount === "string"
    ? h("span", { title: exactMoney(amount) }, money(amount))
    : null;
}

/**
 * Requests with no price are not in a cost, so with any of them it is a lower bound.
 * @type {(usage: Priced, isEstimated?: boolean) => Child}
 */
export function cost({ cost, unpriced_requests: unpriced }, isEstimated = false) {
  if (cost === null) return "No price";
  return [unpriced > 0 ? "≥ " : isEstimated && "≈ ", amount(cost)];
}

/** @type {(usage: Priced) => Child} */
export function unpricedRemark({ unpriced_requests: unpriced }) {
  return unpriced > 0 && `${counted(unpriced, "request")} unpriced`;
}

/** @type {(usage: Priced, isEstimated?: boolean) => Child} */
export function costCell(usage, isEstimated) {
  return remarked(cost(usage, isEstimated), usage.cost !== null && unpricedRemark(usage));
}

/** @type {(total: number, estimated: number) => Child} */
export function tokens(total, estimated) {
  return [estimated > 0 && "≈ ", count(total)];
}

/** @type {(estimated: number) => Child} */
export function estimatedRemark(estimated) {
  return estimated > 0 && `${count(estimated)} estimated`;
}

/**
 * The cached share is of the input for which the engine told it. Unknown is not zero.
 * @type {(input: number, cached: Figure, unknown: number) => Child}
 */
export function cachedRemark(input, cached, unknown) {
  const known = input - unknown;
  if (input === 0) return null;
  if (known <= 0 || cached === null) return "Cached part unknown";
  const share = `${percent(cached / known)} cached`;
  return unknown > 0 ? `${share}, of ${count(known)} known` : share;
}

/**
 * One side of a receipt's counts.
 * @type {(receipt: Receipt, side: "input" | "output") => Child}
 */
export function receiptTokens(receipt, side) {
  const value = receipt.tokens[side];
  return value === null ? null : [isEstimated(receipt, side) && "≈ ", count(value)];
}

/** @type {(receipt: Receipt) => Child} */
export function receiptCost(receipt) {
  if (receipt.cost === null) return "No price";
  const isApproximate = isEstimated(receipt, "input") || receipt.flags.includes("unpriced_usage");
  return [isApproximate && "≈ ", amount(receipt.cost)];
}

/** @type {(receipt: Receipt, side: "input" | "output") => boolean} */
function isEstimated({ tokens, flags }, side) {
  return tokens.source === "estimated" || (side === "input" && flags.includes("input_estimated"));
}
