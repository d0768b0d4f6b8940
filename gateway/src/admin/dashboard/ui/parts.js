// The pieces that pages are made of.

import { h, svg } from "../lib/dom.js";
import { spaced, when } from "../lib/format.js";

export const DASH = "–";

/** @type {Record<string, string>} */
const TONES = {
  ok: "good",
  up: "good",
  active: "good",
  in_service: "good",
  running: "first",
  cancelled: "warn",
  rate_limited: "warn",
  ejected: "warn",
  disabled: "warn",
  on_fallback: "warn",
  failed: "bad",
  rejected: "bad",
  interrupted: "bad",
  refused: "bad",
  down: "bad",
  lost: "bad",
  out_of_service: "bad",
};

/** @type {(state: string) => Child} */
export function badge(state) {
  return h("span", { class: `badge ${TONES[state] ?? ""}` }, spaced(state));
}

/**
 * Text that someone else chose: it may be long, or run from right to left.
 * @type {(text: string | null | undefined) => Child}
 */
export function name(text) {
  return typeof text === "string" ? h("bdi", { class: "name", title: text }, text) : null;
}

/** @type {(text: string | null | undefined) => Child} */
export function code(text) {
  return text ? h("code", {}, text) : null;
}

/** @type {(href: string, ...content: Child[]) => Child} */
export function link(href, ...content) {
  return h("a", { href }, content);
}

/** @type {(label: string, href: string, style?: string) => Child} */
export function linkButton(label, href, style = "") {
  return h("a", { class: `button ${style}`, href, "data-key": label }, label);
}

/**
 * `subject` tells a screen reader which row a button belongs to.
 * @type {(label: string, onclick: EventListener, style?: string, subject?: string) => Child}
 */
export function button(label, onclick, style, subject) {
  const named = { "aria-label": subject && `${label} ${subject}`, "data-key": label };
  return h("button", { type: "button", class: style, onclick, ...named }, label);
}

/** @type {(...content: Child[]) => Child} */
export function note(...content) {
  return h("p", { class: "note" }, content);
}

/** @type {(text: string) => Child} */
export function blank(text) {
  return h("p", { class: "blank" }, text);
}

/** @type {(title: Child, about: Child, ...actions: Child[]) => Child} */
export function heading(title, about, ...actions) {
  const words = h("div", {}, h("h1", {}, title), note(about));
  return h(
    "div",
    { class: "heading", "data-key": "heading" },
    words,
    h("div", { class: "actions" }, actions),
  );
}

/** @type {(label: string, href: string) => Child} */
export function back(label, href) {
  return h("a", { class: "back", href, "data-key": "back" }, `← ${label}`);
}

/** @type {(title: string, aside: Child, ...content: Child[]) => Child} */
export function card(title, aside, ...content) {
  const top = h("header", {}, h("h2", {}, title), h("div", { class: "note actions" }, aside));
  return h("section", { class: "card", "aria-label": title, "data-key": title }, top, content);
}

/** @type {(key: string, ...cards: Child[]) => Child} */
export function pair(key, ...cards) {
  return h("div", { class: "pair", "data-key": key }, cards);
}

/** @type {(title: string, advice: Child, ...actions: Child[]) => Child} */
export function empty(title, advice, ...actions) {
  const dial = svg("path", { d: "M11 37a17 17 0 1 1 26 0M24 27l-9 3" });
  const picture = svg("svg", { viewBox: "0 0 48 48", "aria-hidden": "true" }, dial);
  const buttons = h("div", { class: "actions" }, actions);
  return h(
    "div",
    { class: "empty", "data-key": "empty" },
    picture,
    h("h2", {}, title),
    h("p", {}, advice),
    buttons,
  );
}

/** @type {(tone: string, ...content: Child[]) => Child} */
export function notice(tone, ...content) {
  return h("p", { class: `notice ${tone}`, "data-key": `notice ${tone}` }, content);
}

/** @type {(summary: Child, ...content: Child[]) => HTMLDetailsElement} */
export function disclosure(summary, ...content) {
  return h("details", {}, h("summary", {}, summary), content);
}

/** @type {(figures: (Fact | null | false)[]) => Child} */
export function tiles(figures) {
  const tile = (/** @type {Fact} */ [label, value, remark]) =>
    h(
      "div",
      {},
      h("dt", {}, label),
      h("dd", {}, value ?? DASH),
      h("dd", { class: "note" }, remark),
    );
  const shown = figures.filter((figure) => figure !== null && figure !== false);
  return h("dl", { class: `tiles of-${shown.length}`, "data-key": "tiles" }, shown.map(tile));
}

/**
 * A row whose value is unknown is left out.
 * @type {(rows: Fact[]) => Child}
 */
export function facts(rows) {
  const row = (/** @type {Fact} */ [label, value, remark]) =>
    h("div", {}, h("dt", {}, label), h("dd", {}, value, remark && [" ", h("small", {}, remark)]));
  const known = rows.filter(([, value]) => value);
  return known.length > 0 && h("dl", { class: "facts" }, known.map(row));
}

/** @type {(texts: string[]) => Child} */
export function chips(texts) {
  return texts.length > 0 && texts.map((text) => h("bdi", { class: "chip" }, text));
}

/** @type {(parts: Child[], separator?: string) => Child} */
export function joined(parts, separator = " · ") {
  const given = parts.filter(Boolean);
  return given.length > 0 && given.map((part, index) => [index > 0 && separator, part]);
}

/**
 * Draws what has been read, or says why there is nothing. `subject` begins a sentence, as "The keys" does.
 * @template Data
 * @param {Resource<Data>} resource
 * @param {string} subject
 * @param {(data: Data) => Child} draw
 * @returns {Child}
 */
export function loaded({ data, error, loadedAt }, subject, draw) {
  if (data === null || loadedAt === null) {
    if (!error)
      return h("p", { class: "blank loading", "data-key": `loading ${subject}` }, "Loading…");
    return notice("bad", `${subject} cannot be shown. ${error.message}`);
  }
  const age =
    error &&
    notice("warn outdated", `${subject}: this is as of ${when(loadedAt)}. ${error.message}`);
  return [age, draw(data)];
}

/**
 * Links to the other pages about the same thing.
 * @type {(...links: ([title: string, href: string] | false)[]) => Child}
 */
export function related(...links) {
  const items = links.map((each) => each && link(each[1], each[0]));
  return h(
    "nav",
    { class: "related", "aria-label": "Related pages", "data-key": "related" },
    items,
  );
}
