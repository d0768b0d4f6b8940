// The page and its filters live in the URL's fragment, so that every view can be linked to.

/** @type {(query: Query) => string} */
export function queryString(query) {
  const given = Object.entries(query).filter(([, value]) => (value ?? "") !== "");
  const text = new URLSearchParams(given.map(([name, value]) => [name, String(value)])).toString();
  return text && `?${text}`;
}

/** @type {(page: string, query?: Query) => string} */
export function href(page, query = {}) {
  return `#/${page}${queryString(query)}`;
}

/** @type {() => {name: string, query: URLSearchParams}} */
export function current() {
  const [, name = "", query = ""] = /^#\/([^?]*)(.*)/.exec(location.hash) ?? [];
  return { name, query: new URLSearchParams(query) };
}

/**
 * The present view with some parameters changed.
 * @type {(changes: Query) => string}
 */
export function amended(changes) {
  const { name, query } = current();
  return href(name, { ...Object.fromEntries(query), ...changes });
}

/**
 * Changes filters, and goes back to a list's first page. Unlike following a link, it leaves the fields
 * as the user has them. Typing replaces the history's entry, so that Back does not undo it letter by letter.
 * @type {(changes: Query, isTyped?: boolean) => void}
 */
export function setFilters(changes, isTyped = false) {
  const target = amended({ after: null, skip: null, ...changes });
  if (target === location.hash) return;
  if (isTyped) history.replaceState(null, "", target);
  else history.pushState(null, "", target);
  redraw();
}

/** @type {(query: URLSearchParams, names: string[]) => Query} */
export function pick(query, names) {
  return Object.fromEntries(names.map((name) => [name, query.get(name)]));
}

/** @type {() => void} */
export function redraw() {
  dispatchEvent(new Event("redraw"));
}
