// The page and its filters live in the URL's fragment, so that every view can be linked to.

/** @type {(query: Query) => string} */
export function search(query) {
  const given = Object.entries(query).filter(([, value]) => (value ?? "") !== "");
  const text = new URLSearchParams(given.map(([name, value]) => [name, String(value)])).toString();
  return text && `?${text}`;
}

/** @type {(page: string, query?: Query) => string} */
export function href(page, query = {}) {
  return `#/${page}${search(query)}`;
}

/** @type {() => {name: string, query: URLSearchParams}} */
export function current() {
  const [, name = "", query = ""] = /^#\/([^?]*)(.*)/.exec(location.hash) ?? [];
  return { name, query: new URLSearchParams(query) };
}

/**
 * Unlike following a link, this leaves the page's fields as the user has them.
 * @type {(page: string, query: Query) => void}
 */
export function filter(page, query) {
  if (href(page, query) !== location.hash) history.pushState(null, "", href(page, query));
  refresh();
}

/** @type {() => void} */
export function refresh() {
  dispatchEvent(new Event("refresh"));
}
