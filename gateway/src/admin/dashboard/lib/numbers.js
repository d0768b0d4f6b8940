// Reads numbers as people type them. What could mean two amounts is refused, and never guessed.

import { caller } from "./caller.js";

/** Its message says what to type instead. */
export class NumberError extends Error {}

/** @type {Record<string, number>} */
const ZEROS = { k: 3, m: 6, b: 9 };
const MONEY_PLACES = 9;
/** Its mark stands for thousands in some countries, and for decimals in others. */
const AMBIGUOUS = /^[1-9]\d{0,2}[.,]\d{3}$/;

/**
 * Digits with a dot, such as `-1234.5`, from text such as `-1.234,5`.
 * @type {(typed: string, isWhole: boolean) => string}
 */
function plain(typed, isWhole) {
  const [, sign, digits] = /^([+\-−]?)(.*)$/s.exec(typed.trim()) ?? [];
  const minus = sign && sign !== "+" ? "-" : "";
  if (!isWhole && AMBIGUOUS.test(digits)) {
    const [whole, rest] = digits.split(/[.,]/);
    const decimal = `${whole}.${rest.endsWith("0") ? rest.slice(0, 2) : `${rest}0`}`;
    throw new NumberError(
      `could mean two amounts. Write ${minus}${whole}${rest} or ${minus}${decimal}`,
    );
  }
  const grouped = /^([1-9]\d{0,2}([.,\s'’_])\d{3}(?:\2\d{3})*)(?:(?!\2)[.,](\d+))?$/.exec(digits);
  const ungrouped = /^(?=.*\d)(\d*)()(?:[.,](\d+))?$/.exec(digits);
  const [, whole, , fraction] = grouped ?? ungrouped ?? [];
  if (whole === undefined)
    throw new NumberError(`must be a number, such as ${isWhole ? "5000" : "25.50"}`);
  return `${minus}${whole.replace(/\D/g, "") || "0"}${fraction ? `.${fraction}` : ""}`;
}

/**
 * Only the gateway's own currency may be named, since nothing is converted.
 * @type {(typed: string) => string}
 */
function withoutCurrency(typed) {
  const { currency } = caller;
  const style = /** @type {const} */ ({
    style: "currency",
    currency,
    currencyDisplay: "narrowSymbol",
  });
  const parts = /^[A-Z]{3}$/.test(currency)
    ? new Intl.NumberFormat("en", style).formatToParts(1)
    : [];
  const sign = parts.find(({ type }) => type === "currency")?.value ?? currency;
  const rest = typed.replace(currency, "").replace(sign, "");
  if (/\p{Sc}/u.test(rest)) throw new NumberError(`must be in ${currency}`);
  return rest;
}

/**
 * An amount of money as the API takes it, which is a decimal string.
 * @type {(typed: string, options?: {isSigned?: boolean}) => string}
 */
export function parseDecimal(typed, { isSigned = false } = {}) {
  const amount = plain(withoutCurrency(typed), false);
  if (amount.startsWith("-") && !isSigned) throw new NumberError("cannot be negative");
  if ((amount.split(".")[1] ?? "").length > MONEY_PLACES) {
    throw new NumberError(`can have at most ${MONEY_PLACES} decimal places`);
  }
  return amount;
}

/**
 * A count, which may end in k, M or B.
 * @type {(typed: string, range?: {min?: number, max?: number}) => number}
 */
export function parseWhole(typed, { min = 0, max = Number.MAX_SAFE_INTEGER } = {}) {
  const [, digits, suffix] = /^(.*?)\s*([kmb]?)$/is.exec(typed.trim()) ?? [];
  if (suffix && AMBIGUOUS.test(digits))
    throw new NumberError("could mean two amounts. Write it out in full");
  const amount = plain(digits, true);
  const number = Number(`${amount}e${ZEROS[suffix.toLowerCase()] ?? 0}`);
  // "25.00" is a whole number, but whoever types it means money.
  if (!Number.isInteger(number) || (!suffix && amount.includes("."))) {
    throw new NumberError("must be a whole number, with no decimals");
  }
  if (number < min) throw new NumberError(`must be at least ${min.toLocaleString("en")}`);
  if (number > max) throw new NumberError(`must be at most ${max.toLocaleString("en")}`);
  return number;
}
