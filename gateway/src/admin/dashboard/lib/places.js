// Where the user was in each view, so that coming back to a list finds its filters, scrolling and focus.

import { href } from "./route.js";

const MAX_REMEMBERED = 100;

/** @type {Map<string, {scrollY: number, link: string | null}>} By a view's fragment. */
const places = new Map();
/** @type {Map<string, string>} By a page's name, its list as it was last shown. */
const lists = new Map();

/**
 * @template Value
 * @param {Map<string, Value>} map
 * @param {string} key
 * @param {Value} value
 */
export function remember(map, key, value) {
  map.delete(key);
  map.set(key, value);
  if (map.size > MAX_REMEMBERED) map.delete([...map.keys()][0]);
}

/** @type {(hash: string) => void} */
export function notePlace(hash) {
  const link = document.activeElement?.closest("main a")?.getAttribute("href") ?? null;
  remember(places, hash, { scrollY, link });
}

/** @type {(hash: string) => void} */
export function forgetPlace(hash) {
  places.delete(hash);
}

/**
 * A view that is new begins at its top, with the focus there for a screen reader.
 * @type {(main: HTMLElement) => void}
 */
export function restorePlace(main) {
  const place = places.get(location.hash);
  const link = [...main.querySelectorAll("a")].find(
    (each) => each.getAttribute("href") === place?.link,
  );
  (link ?? main).focus({ preventScroll: true });
  scrollTo(0, place?.scrollY ?? 0);
}

/** @type {(page: string) => void} */
export function noteList(page) {
  lists.set(page, location.hash);
}

/** @type {(page: string, otherwise?: Query) => string} */
export function lastList(page, otherwise) {
  return lists.get(page) || href(page, otherwise);
}

/** @type {() => void} */
export function forgetPlaces() {
  places.clear();
  lists.clear();
}
