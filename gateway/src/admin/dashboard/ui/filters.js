// The controls above a list or a report. Each changes one parameter of the URL.

import { isOperator } from "../lib/caller.js";
import { h } from "../lib/dom.js";
import { dateAndClock } from "../lib/format.js";
import { CALENDAR, RECENT } from "../lib/period.js";
import { current, href, setFilters } from "../lib/route.js";
import { DAY_MS, ZONES, wallClock } from "../lib/zones.js";
import { disclosure, linkButton, notice } from "./parts.js";

const TYPING_PAUSE_MS = 250;
// A report that ends "now" is this old at most when it is asked for again.
const NEARLY_NOW_MS = 120_000;

let typingTimer = 0;

/** @type {(event: Event) => string} */
export const valueOf = (event) => /** @type {HTMLInputElement} */ (event.target).value;

/** @type {(label: string, control: Child) => Child} */
export function labelled(label, control) {
  return h("label", { class: "field", "data-key": label }, h("span", {}, label), control);
}

/**
 * An option is a value, and the text for it if that differs.
 * @type {(options: string[][], chosen: string | null | undefined, attributes: Attributes) => HTMLSelectElement}
 */
export function dropdown(options, chosen, attributes) {
  const value = chosen ?? "";
  // One that a link or a setting chose is offered even if the list lacks it.
  const all = options.some(([known]) => known === value) ? options : [...options, [value]];
  const option = (/** @type {string[]} */ [each, text = each]) =>
    h("option", { value: each, selected: each === value, "data-key": each }, text);
  return h("select", attributes, all.map(option));
}

/** @type {(...controls: Child[]) => Child} */
export function filters(...controls) {
  const onsubmit = (/** @type {Event} */ event) => event.preventDefault();
  return h(
    "form",
    { class: "filters", autocomplete: "off", onsubmit, "data-key": "filters" },
    controls,
  );
}

/**
 * Filters that are folded away until one of `names` is in use.
 * @type {(names: string[], ...controls: Child[]) => Child}
 */
export function moreFilters(names, ...controls) {
  const folded = disclosure("More filters", h("div", { class: "filters" }, controls));
  folded.open = names.some((name) => current().query.has(name));
  return folded;
}

/** @type {(label: string, name: string, attributes?: Attributes) => Child} */
export function textFilter(label, name, attributes) {
  const onchange = (/** @type {Event} */ event) => setFilters({ [name]: valueOf(event).trim() });
  const value = current().query.get(name);
  return labelled(label, h("input", { value, placeholder: "Any", onchange, ...attributes }));
}

/**
 * It applies as the user types.
 * @type {(label: string, placeholder: string) => Child}
 */
export function searchFilter(label, placeholder) {
  const oninput = (/** @type {Event} */ event) => {
    const [search, page] = [valueOf(event).trim(), current().name];
    clearTimeout(typingTimer);
    const apply = () => page === current().name && setFilters({ search }, true);
    typingTimer = setTimeout(apply, TYPING_PAUSE_MS);
  };
  const value = current().query.get("search");
  return labelled(label, h("input", { type: "search", value, placeholder, oninput }));
}

/** @type {(label: string, name: string, options: string[][], chosen?: string | null) => Child} */
export function choiceFilter(label, name, options, chosen = current().query.get(name)) {
  const onchange = (/** @type {Event} */ event) => setFilters({ [name]: valueOf(event) });
  return labelled(label, dropdown(options, chosen, { "aria-label": label, onchange }));
}

/**
 * An operator may name any tenant. Others choose among `offered`, if there is a choice.
 * @type {(chosen: string | null, offered: string[]) => Child}
 */
export function tenantFilter(chosen, offered) {
  if (isOperator()) return textFilter("Tenant", "tenant", { list: "tenants" });
  const options = offered.map((tenant) => [tenant]);
  return offered.length > 1 && choiceFilter("Tenant", "tenant", options, chosen);
}

export const modelFilter = () => textFilter("Model", "model", { list: "models" });
export const engineFilter = () => textFilter("Engine", "upstream", { list: "engines" });

/** @type {(period: Period, options?: {hasAllTime?: boolean}) => Child} */
export function periodFilter({ choice, zone, range }, { hasAllTime = false } = {}) {
  const [from, to] = range().map((ms) => (Number.isNaN(ms) ? null : ms));
  // A field shows seconds only if its value has some.
  const local = (/** @type {Figure} */ ms) =>
    ms === null ? null : wallClock(ms, zone).replace(/:00$/, "");
  const onchange = (/** @type {Event} */ event) => {
    const chosen = valueOf(event);
    const none = { minutes: null, period: null, from: null, to: null };
    const start = local(from ?? Date.now() - DAY_MS)?.slice(0, 16);
    if (chosen === "custom") setFilters({ ...none, from: start, to: local(to) });
    else setFilters({ ...none, [CALENDAR.has(chosen) ? "period" : "minutes"]: chosen });
  };
  const calendar = [...CALENDAR].filter(([key]) => hasAllTime || key !== "all");
  const options = [
    ...RECENT,
    ...calendar.map(([key, { title }]) => [key, title]),
    ["custom", "From … to …"],
  ];
  /** @type {(label: string, name: string, ms: Figure) => Child} */
  const end = (label, name, ms) => {
    // The field reports each half-typed year as a change.
    const apply = (/** @type {Event} */ event) =>
      /^0/.test(valueOf(event)) || setFilters({ [name]: valueOf(event) }, true);
    return textFilter(label, name, { type: "datetime-local", value: local(ms), onchange: apply });
  };
  return [
    labelled("Period", dropdown(options, choice, { "aria-label": "Period", onchange })),
    choice === "custom" && [end("From", "from", from), end("To, not included", "to", to)],
    choiceFilter(
      "Time zone",
      "tz",
      ZONES.map((each) => [each]),
      zone,
    ),
  ];
}

/**
 * Draws a report, unless its period cannot be read.
 * @type {(period: Period, draw: () => Child) => Child}
 */
export function within({ problem }, draw) {
  return problem ? notice("bad", problem) : draw();
}

/**
 * The times that an answer says it covers, which may be fewer than were asked for.
 * @type {(report: {from: string | null, to: string | null} | null, period: Period) => Child}
 */
export function covered(report, { zone }) {
  if (!report) return null;
  const from = report.from ? `From ${dateAndClock(report.from)}` : "From the start";
  const isNow = report.to === null || Math.abs(Date.parse(report.to) - Date.now()) < NEARLY_NOW_MS;
  if (isNow && Date.parse(report.from ?? "") > Date.now())
    return `${from}, which is still to come.`;
  return `${from} until ${isNow ? "now" : dateAndClock(report.to ?? "")}, ${zone}.`;
}

/** @type {() => Child} */
export function clearFilters() {
  const { name, query } = current();
  const isFiltered = [...query.keys()].some((key) => !["after", "skip"].includes(key));
  return isFiltered && linkButton("Clear filters", href(name));
}
