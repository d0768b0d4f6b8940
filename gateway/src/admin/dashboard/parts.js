// The pieces that pages are made of.

import { h, svg } from "./dom.js";

export const DASH = "–";

/** @type {Record<string, string>} */
const TONES = {
  ok: "good",
  up: "good",
  active: "good",
  cancelled: "warn",
  rate_limited: "warn",
  ejected: "warn",
  failed: "bad",
  rejected: "bad",
  interrupted: "bad",
  down: "bad",
  lost: "bad",
};

/** @type {(state: string) => Child} */
export function badge(state) {
  return h("span", { class: `badge ${TONES[state] ?? ""}` }, state.replaceAll("_", " "));
}

/**
 * Text that someone else chose: it may be long, or run from right to left.
 * @type {(text: string | null) => Child}
 */
export function name(text) {
  return text === null ? null : h("bdi", { class: "name", title: text }, text);
}

/** @type {(title: Child, note: Child, ...actions: Child[]) => Child} */
export function heading(title, note, ...actions) {
  const words = h("div", {}, h("h1", {}, title), h("p", { class: "note" }, note));
  return h("div", { class: "heading" }, words, h("div", { class: "actions" }, actions));
}

/** @type {(label: string, href: string) => Child} */
export function back(label, href) {
  return h("a", { class: "back", href }, `← ${label}`);
}

/** @type {(title: string, aside: Child, ...content: Child[]) => Child} */
export function card(title, aside, ...content) {
  const top = h("header", {}, h("h2", {}, title), h("div", { class: "note" }, aside));
  return h("section", { class: "card", "aria-label": title, "data-key": title }, top, content);
}

/** @type {(title: string, advice: Child, ...actions: Child[]) => Child} */
export function empty(title, advice, ...actions) {
  const dial = svg("path", { d: "M11 37a17 17 0 1 1 26 0M24 27l-9 3" });
  const picture = svg("svg", { viewBox: "0 0 48 48", "aria-hidden": "true" }, dial);
  return h("div", { class: "empty" }, picture, h("h2", {}, title), h("p", {}, advice), actions);
}

/** @type {(tone: string, ...content: Child[]) => Child} */
export function notice(tone, ...content) {
  return h("p", { class: `notice ${tone}`, "data-key": `notice ${tone}` }, content);
}

/** @type {(label: string, onclick: EventListener, style?: string) => Child} */
export function button(label, onclick, style) {
  return h("button", { type: "button", class: style, onclick }, label);
}

/** @type {(figures: Fact[]) => Child} */
export function tiles(figures) {
  const tile = (/** @type {Fact} */ [label, value, note]) =>
    h("div", {}, h("dt", {}, label), h("dd", {}, value ?? DASH), h("dd", { class: "note" }, note));
  return h("dl", { class: "tiles", "data-key": "tiles" }, figures.map(tile));
}

/**
 * A row whose value is unknown is left out.
 * @type {(rows: Fact[]) => Child}
 */
export function facts(rows) {
  const row = (/** @type {Fact} */ [label, value, note]) =>
    h("div", {}, h("dt", {}, label), h("dd", {}, value, note && [" ", h("small", {}, note)]));
  const known = rows.filter(([, value]) => value);
  return known.length > 0 && h("dl", { class: "facts" }, known.map(row));
}

/**
 * A column in which nothing is known is left out.
 * @template Row
 * @param {Row[]} rows
 * @param {[title: string, cell: (row: Row) => Child, style?: string][]} columns
 * @param {(row: Row) => string} [key] Keeps focus on its row when others come before it.
 * @returns {Child}
 */
export function table(rows, columns, key) {
  const shown = columns
    .map(([title, cell, style]) => ({ title, style, cells: rows.map(cell) }))
    .filter(({ cells }) => cells.some(Boolean));
  const head = shown.map(({ title, style }) => h("th", { class: style, scope: "col" }, title));
  const body = rows.map((row, index) => {
    const line = shown.map(({ cells, style }) => h("td", { class: style }, cells[index] ?? DASH));
    return h("tr", { "data-key": key?.(row) }, line);
  });
  const grid = h("table", {}, h("thead", {}, h("tr", {}, head)), h("tbody", {}, body));
  return h("div", { class: "table" }, grid);
}

/** @type {(label: string, control: Child) => Child} */
export function field(label, control) {
  return h("label", { class: "field" }, h("span", {}, label), control);
}

/** @type {(label: string, name: string, options: string[][], chosen?: string | null) => Child} */
export function select(label, name, options, chosen) {
  const option = (/** @type {string[]} */ [value, text = value]) =>
    h("option", { value, selected: value === (chosen ?? ""), "data-key": value }, text);
  return field(label, h("select", { name, "aria-label": label }, options.map(option)));
}

/**
 * A filter by one of `values`. One that a link chose is offered even if it no longer exists.
 * @type {(label: string, name: string, values: string[], query: URLSearchParams) => Child}
 */
export function choice(label, name, values, query) {
  const chosen = query.get(name);
  const offered = [...new Set(chosen ? [...values, chosen] : values)];
  return select(label, name, [["", "All"], ...offered.map((value) => [value])], chosen);
}

/** @type {(first: string | null, next: string | null) => Child} */
export function pager(first, next) {
  const link = (/** @type {string | null} */ href, /** @type {string} */ text) =>
    href && h("a", { class: "button", href, "data-key": text }, text);
  const links = [link(first, "First page"), link(next, "Next page")];
  return (first || next) && h("div", { class: "pager", "data-key": "pager" }, links);
}

/** @type {(tenants: Tenant[], upstreams: Upstream[], query: URLSearchParams) => Child} */
export function tenantAndModel(tenants, upstreams, query) {
  const [names, models] = [tenants.map((it) => it.name), upstreams.flatMap((it) => it.models)];
  return [choice("Tenant", "tenant", names, query), choice("Model", "model", models, query)];
}
