// Figures as text. An unknown figure gives null, which becomes a dash or no row at all.

import { caller } from "./caller.js";
import { BROWSER_ZONE } from "./zones.js";

/** @typedef {(value: Figure | undefined) => string | null} Format */

/** @type {(write: (value: number) => string) => Format} */
const ifKnown = (write) => (value) => (typeof value === "number" ? write(value) : null);

/** @type {(options: Intl.NumberFormatOptions) => Intl.NumberFormat} */
const numbers = (options) => new Intl.NumberFormat("en", options);
const whole = numbers({ maximumFractionDigits: 0 });
const brief = numbers({ maximumSignificantDigits: 3 });
const short = numbers({ maximumSignificantDigits: 3, notation: "compact" });
const unrounded = numbers({ maximumFractionDigits: 9 });
const exact = numbers({ minimumFractionDigits: 2, maximumFractionDigits: 9 });
const cents = numbers({ minimumFractionDigits: 2, maximumFractionDigits: 2 });

export const count = ifKnown(whole.format);
export const compact = ifKnown(short.format);
export const roughly = ifKnown(brief.format);
export const quantity = ifKnown(unrounded.format);
export const speed = ifKnown((rate) => `${(rate < 1000 ? brief : whole).format(rate)} tok/s`);

export const percent = ifKnown((share) => {
  if (share > 0 && share < 0.001) return "<0.1%";
  // Rounding must not make "nearly all" look like "all".
  if (share > 0.999 && share < 1) return ">99.9%";
  return `${Number((share * 100).toFixed(1))}%`;
});

export const duration = ifKnown((ms) => {
  if (ms < 999.5) return `${brief.format(Number(ms.toFixed(2)))} ms`;
  if (ms < 120_000) return `${brief.format(ms / 1000)} s`;
  return ms < 7_200_000 ? `${brief.format(ms / 60_000)} min` : `${brief.format(ms / 3_600_000)} h`;
});

export const bytes = ifKnown((size) =>
  size < 2 ** 30 ? `${whole.format(size / 2 ** 20)} MiB` : `${brief.format(size / 2 ** 30)} GiB`,
);

/**
 * Every place that the gateway gave. `Intl` reads a decimal string without rounding it to a float.
 * @type {(amount: string | null | undefined, currency?: string) => string | null}
 */
export function exactMoney(amount, currency = caller.currency) {
  if (typeof amount !== "string") return null;
  return `${exact.format(/** @type {`${number}`} */ (amount))} ${currency}`.trim();
}

/**
 * To the cent, or to three digits for an amount below one.
 * @type {(amount: string | null | undefined, currency?: string) => string | null}
 */
export function money(amount, currency = caller.currency) {
  if (typeof amount !== "string") return null;
  const value = Number(amount);
  const text =
    Math.abs(value) < 1 ? exact.format(Number(value.toPrecision(3))) : cents.format(value);
  return `${text} ${currency}`.trim();
}

/** @type {(number: number, noun: string, plural?: string) => string} */
export function counted(number, noun, plural = `${noun}s`) {
  return `${count(number)} ${number === 1 ? noun : plural}`;
}

/**
 * A word of the API, such as `rate_limited`, as prose.
 * @type {(word: string) => string}
 */
export const spaced = (word) => word.replaceAll("_", " ");

/** @type {(text: string) => string} */
export const capitalised = (text) => text.charAt(0).toUpperCase() + text.slice(1);

let zone = BROWSER_ZONE;
/** @type {Map<string, Intl.DateTimeFormat>} Making one takes far longer than using it. */
const styles = new Map();

export const shownZone = () => zone;

/**
 * Sets the zone in which all times are shown.
 * @type {(name: string) => void}
 */
export function showTimesIn(name) {
  if (name !== zone) styles.clear();
  zone = name;
}

/** @type {(options: Intl.DateTimeFormatOptions) => (at: string | number) => string} */
function times(options) {
  const key = JSON.stringify(options);
  return (at) => {
    const style =
      styles.get(key) ?? new Intl.DateTimeFormat("en-GB", { ...options, timeZone: zone });
    styles.set(key, style);
    return style.format(new Date(at));
  };
}

export const clock = times({ timeStyle: "short" });
export const clockWithSeconds = times({ timeStyle: "medium" });
export const day = times({ dateStyle: "medium" });
export const dayAndMonth = times({ day: "numeric", month: "short" });
export const dayAndClock = times({
  day: "numeric",
  month: "short",
  hour: "2-digit",
  minute: "2-digit",
});
export const dateAndClock = times({ dateStyle: "medium", timeStyle: "short" });
export const instant = times({ dateStyle: "medium", timeStyle: "long" });
const year = times({ year: "numeric" });

/**
 * As much of a time as tells it from now.
 * @type {(at: string) => string}
 */
export function when(at) {
  if (day(at) === day(Date.now())) return clockWithSeconds(at);
  return year(at) === year(Date.now()) ? dayAndClock(at) : dateAndClock(at);
}

/** @type {Record<Method, string>} */
export const METHODS = { timings: "engine's timings", usage_wall: "over the whole call" };

/** For a chart, whose title names the currency. */
export const plainMoney = ifKnown((amount) => money(amount.toFixed(9), "") ?? "");
