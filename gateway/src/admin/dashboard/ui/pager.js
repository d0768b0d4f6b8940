// Leads from page to page of a list, and says where in it the user is.

import { h } from "../lib/dom.js";
import { count } from "../lib/format.js";
import { remember } from "../lib/places.js";
import { amended, current } from "../lib/route.js";
import { linkButton } from "./parts.js";

const PAGE_SIZE = 50;
/** For lists whose rows are tall, and take the gateway longer to make. */
export const SHORT_PAGE_SIZE = 25;

/** @type {Map<string, string>} By a page's link, that of the page before it. A cursor only leads onwards. */
const previousLinks = new Map();

/** @type {(query: URLSearchParams) => number} */
const skipped = (query) => Math.max(Math.trunc(Number(query.get("skip"))) || 0, 0);

/**
 * The parameters that ask the API for the page that a URL names.
 * @type {(query: URLSearchParams, size?: number) => Query}
 */
export function paging(query, size = PAGE_SIZE) {
  return { after: query.get("after"), limit: size };
}

/**
 * A later page without rows is not an empty list: it still needs its link to the first page.
 * @type {(list: List<unknown>) => boolean}
 */
export const isEmptyList = ({ data }) => data.length === 0 && !current().query.has("after");

/** @type {(list: List<unknown>, total?: string | null) => Child} */
export function pager({ data, next }, total) {
  const { query } = current();
  const skip = skipped(query);
  const nextLink = next && amended({ after: next, skip: skip + data.length });
  if (nextLink) remember(previousLinks, nextLink, amended({}));
  const firstLink = query.has("after") ? amended({ after: null, skip: null }) : null;
  const links = { first: firstLink, previous: previousLinks.get(amended({})), next: nextLink };
  const seen = count(skip + data.length);
  return navigation(skip, data.length, total ?? (next ? `more than ${seen}` : seen), links);
}

/**
 * For rows that are all at hand.
 * @template Row
 * @param {Row[]} all
 * @returns {{rows: Row[], links: Child}}
 */
export function localPage(all) {
  const lastPage = Math.max(Math.ceil(all.length / PAGE_SIZE) - 1, 0);
  const skip = Math.min(skipped(current().query), lastPage * PAGE_SIZE);
  const rows = all.slice(skip, skip + PAGE_SIZE);
  const links = {
    first: skip > 0 ? amended({ skip: null }) : null,
    previous: skip > 0 ? amended({ skip: Math.max(skip - PAGE_SIZE, 0) || null }) : null,
    next: skip + PAGE_SIZE < all.length ? amended({ skip: skip + PAGE_SIZE }) : null,
  };
  return { rows, links: navigation(skip, rows.length, count(all.length), links) };
}

/** @type {(skip: number, shown: number, total: Child, links: Record<string, string | null | undefined>) => Child} */
function navigation(skip, shown, total, { first, previous, next }) {
  const place = shown > 0 && [`${count(skip + 1)}–${count(skip + shown)} of `, total];
  const buttons = [
    first && first !== previous && linkButton("First page", first),
    previous && linkButton("Previous page", previous),
    next && linkButton("Next page", next),
  ];
  return h(
    "div",
    { class: "pager", "data-key": "pager" },
    h("p", { class: "note" }, place),
    h("div", { class: "actions" }, buttons),
  );
}
