// Figures as text. An unknown figure gives null, which becomes a dash or no row at all.

/** @typedef {(value: Figure | undefined) => string | null} Format */

/** @type {(write: (value: number) => string) => Format} */
const ifKnown = (write) => (value) => (typeof value === "number" ? write(value) : null);

const whole = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const brief = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 });
const short = new Intl.NumberFormat("en", { maximumSignificantDigits: 3, notation: "compact" });
const exact = new Intl.NumberFormat("en", { minimumFractionDigits: 2, maximumFractionDigits: 9 });
const cents = new Intl.NumberFormat("en", { minimumFractionDigits: 2, maximumFractionDigits: 2 });

export const count = ifKnown(whole.format);
export const compact = ifKnown(short.format);
export const speed = ifKnown((rate) => `${(rate < 1000 ? brief : whole).format(rate)} tok/s`);

export const percent = ifKnown((share) => {
  if (share > 0 && share < 0.001) return "<0.1%";
  // Rounding must not make "nearly all" look like "all".
  if (share > 0.999 && share < 1) return ">99.9%";
  return `${Number((share * 100).toFixed(1))}%`;
});

export const duration = ifKnown((ms) => {
  if (ms < 999.5) return `${brief.format(Number(ms.toFixed(2)))} ms`;
  return ms < 120_000 ? `${brief.format(ms / 1000)} s` : `${brief.format(ms / 60_000)} min`;
});

export const bytes = ifKnown((size) =>
  size < 2 ** 30 ? `${whole.format(size / 2 ** 20)} MiB` : `${brief.format(size / 2 ** 30)} GiB`,
);

/** @type {(amount: string | null | undefined, currency: string) => string | null} */
export function money(amount, currency) {
  if (typeof amount !== "string") return null;
  const style = Math.abs(Number(amount)) < 1 ? exact : cents;
  return `${style.format(Number(amount))} ${currency}`.trim();
}

/** @type {(number: number, noun: string) => string} */
export function counted(number, noun) {
  return `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
}

/** @type {(options: Intl.DateTimeFormatOptions) => (at: string) => string} */
function times(options) {
  const style = new Intl.DateTimeFormat("en-GB", options);
  return (at) => style.format(new Date(at));
}

export const clock = times({ timeStyle: "short" });
export const day = times({ dateStyle: "medium" });
export const dayAndClock = times({
  day: "numeric",
  month: "short",
  hour: "2-digit",
  minute: "2-digit",
});
export const instant = times({ dateStyle: "medium", timeStyle: "long" });
export const second = times({ timeStyle: "medium" });

/** @type {(at: string) => string} */
export function when(at) {
  return new Date(at).toDateString() === new Date().toDateString() ? second(at) : dayAndClock(at);
}

/** @type {Record<Method, string>} */
export const METHODS = { timings: "engine's timings", usage_wall: "over the whole call" };
