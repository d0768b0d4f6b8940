// The stretch of time that a page covers, as its URL gives it.

import { BROWSER_ZONE, dateIn, instantOf, isZone, monthIn } from "./zones.js";

const MINUTE_MS = 60_000;
const DAY_MINUTES = 1440;
// Where receipts have been deleted, the gateway has totals only for whole quarters of an hour.
const QUARTER_MS = 15 * MINUTE_MS;

/** By `minutes` in a URL. */
export const RECENT = new Map([
  ["15", "Last 15 minutes"],
  ["60", "Last hour"],
  ["360", "Last 6 hours"],
  ["1440", "Last 24 hours"],
  ["10080", "Last 7 days"],
  ["43200", "Last 30 days"],
]);

/**
 * By `period` in a URL, each with its first date and the first after it.
 * @type {Record<string, {title: string, dates: (zone: string) => string[]}>}
 */
const CALENDAR_PERIODS = {
  today: { title: "Today", dates: (zone) => [dateIn(zone)] },
  yesterday: { title: "Yesterday", dates: (zone) => [dateIn(zone, -1), dateIn(zone)] },
  month: { title: "This month", dates: (zone) => [`${monthIn(zone)}-01`] },
  last_month: {
    title: "Last month",
    dates: (zone) => [`${monthIn(zone, -1)}-01`, `${monthIn(zone)}-01`],
  },
  all: { title: "All time", dates: () => [] },
};
export const CALENDAR = new Map(Object.entries(CALENDAR_PERIODS));

/** @type {(query: URLSearchParams) => string} */
export function zoneOf(query) {
  const asked = query.get("tz");
  return asked && isZone(asked) ? asked : BROWSER_ZONE;
}

/**
 * `usual` is a key of `RECENT` or of `CALENDAR`.
 * @type {(query: URLSearchParams, usual: string) => Period}
 */
export function periodOf(query, usual) {
  const zone = zoneOf(query);
  const [from, to] = [query.get("from"), query.get("to")];
  const choice = from || to ? "custom" : (query.get("minutes") ?? query.get("period") ?? usual);
  /** @type {Period["range"]} */
  const range = () => {
    if (/^\d{1,7}$/.test(choice)) return [recentStart(Number(choice)), null];
    const ends = choice === "custom" ? [from, to] : (CALENDAR.get(choice)?.dates(zone) ?? []);
    return [parseTime(ends[0], zone), parseTime(ends[1], zone)];
  };
  const parameters = () => {
    const [start, end] = range().map((ms) => (ms === null ? null : new Date(ms).toISOString()));
    return { from: start, to: end };
  };
  const problem = problemOf(query, choice, range());
  return {
    choice,
    zone,
    range,
    parameters,
    problem,
    key: JSON.stringify([choice, from, to, zone]),
  };
}

/** @type {(minutes: number) => number} */
function recentStart(minutes) {
  const start = Date.now() - minutes * MINUTE_MS;
  return minutes < DAY_MINUTES ? start : start - (start % QUARTER_MS);
}

/**
 * A time with no offset, and a date, are the zone's. It gives NaN for what is no time.
 * @type {(text: string | null | undefined, zone: string) => number | null}
 */
function parseTime(text, zone) {
  if (!text) return null;
  // A plus that a link did not escape arrives as a space.
  const written = text
    .trim()
    .replace(/^(.{10}) /, "$1T")
    .replace(" ", "+");
  const [form, offset] = /^\d{4}-\d\d-\d\d(?:T[\d:.]+(Z|[+-][\d:]+)?)?$/.exec(written) ?? [];
  if (!form) return NaN;
  // `Date` takes 30 February for a day in March.
  const date = form.slice(0, 10);
  if (new Date(date).toJSON()?.slice(0, 10) !== date) return NaN;
  return offset ? Date.parse(form) : instantOf(form, zone);
}

/** @type {(query: URLSearchParams, choice: string, range: Figure[]) => string | null} */
function problemOf(query, choice, [from, to]) {
  const zone = query.get("tz");
  if (zone && !isZone(zone)) return `"${zone}" is not a time zone. Choose one from the list.`;
  if (!(choice === "custom" || CALENDAR.has(choice) || /^[1-9]\d{0,6}$/.test(choice))) {
    return `"${choice}" is not a period. Choose one from the list.`;
  }
  const unread = Number.isNaN(from) ? "from" : Number.isNaN(to) && "to";
  if (unread) return `"${query.get(unread)}" is not a date or a time, such as 2026-12-31T09:00.`;
  return from !== null && to !== null && from >= to ? "The period ends before it begins." : null;
}
