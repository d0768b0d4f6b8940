// Each model's rates, and where they come from.

import { updateCatalog } from "../forms/billing.js";
import { isAdmin } from "../lib/caller.js";
import { h } from "../lib/dom.js";
import { count, counted, exactMoney, spaced, when } from "../lib/format.js";
import { SLOW_INTERVAL_MS, read } from "../lib/resources.js";
import { href } from "../lib/route.js";
import { filters, searchFilter } from "../ui/filters.js";
import { localPage } from "../ui/pager.js";
import {
  blank,
  button,
  card,
  code,
  disclosure,
  facts,
  heading,
  linkButton,
  loaded,
  name,
  note,
  notice,
} from "../ui/parts.js";
import { remarked, table } from "../ui/table.js";

/** @type {Page} */
export function prices(query) {
  const catalog = read("catalog_read", {}, { intervalMs: SLOW_INTERVAL_MS });
  return [
    heading(
      "Prices",
      "Tokens and characters are priced by the million, and other units singly.",
      linkButton("Past changes", href("audit", { action: "price.change" })),
      isAdmin() && catalog.data?.source && button("Update the catalogue", updateCatalog, "primary"),
    ),
    filters(searchFilter("Search", "A model or an engine")),
    loaded(catalog, "The prices", (found) => [
      models(found, query.get("search") ?? ""),
      source(found),
    ]),
  ];
}

/** @type {(catalog: Catalog, search: string) => Child} */
function models({ models: all }, search) {
  const unpriced = all.filter((model) => model.price_source === null).length;
  const { rows, links } = localPage(
    all.filter(({ model, upstream }) =>
      `${model} ${upstream}`.toLowerCase().includes(search.toLowerCase()),
    ),
  );
  const from = (/** @type {ModelPrice} */ { price_source: source, catalog_model: entry }) =>
    source === "catalog"
      ? remarked("The catalogue", name(entry))
      : source
        ? "The configuration"
        : "No price";
  const others = (/** @type {ModelPrice} */ { rates }) => {
    const rest = Object.entries(rates).filter(
      ([label]) => !["input", "cached_input", "output"].includes(label),
    );
    const items = rest.map(([label, rate]) =>
      h("li", {}, h("span", { class: "note" }, `${spaced(label)} `), rate),
    );
    return (
      rest.length > 0 &&
      disclosure(counted(rest.length, "rate"), h("ul", { class: "changes" }, items))
    );
  };
  const grid = table(
    rows,
    [
      ["Model", (row) => remarked(name(row.model), name(row.upstream))],
      ["From", from],
      ["Input", (row) => exactMoney(row.rates.input), "number"],
      ["Cached input", (row) => exactMoney(row.rates.cached_input), "number"],
      ["Output", (row) => exactMoney(row.rates.output), "number"],
      ["Context", (row) => count(row.context_window), "number"],
      ["Other rates", others],
    ],
    (row) => `${row.model} ${row.upstream}`,
  );
  const warning = `${count(unpriced)} of these ${count(all.length)} ${unpriced === 1 ? "has" : "have"} no price. Such requests are in no cost, and a budget in money refuses them.`;
  return [
    unpriced > 0 && notice("warn", warning),
    card("Models", null, rows.length > 0 ? [grid, links] : blank("No model matches.")),
  ];
}

/** @type {(catalog: Catalog) => Child} */
function source({ source: where, read_at: readAt, entries, skipped, skipped_entries: reasons }) {
  if (!where)
    return card(
      "Catalogue",
      null,
      note("None is configured. One under ", code("[catalog]"), " prices hosted models by itself."),
    );
  const items = Object.entries(reasons).map(([entry, reason]) =>
    h("li", {}, code(entry), ` ${reason}`),
  );
  return card(
    "Catalogue",
    null,
    facts([
      ["Source", code(where)],
      ["Read", readAt && when(readAt)],
      ["Entries", count(entries), skipped > 0 && `and ${count(skipped)} that could not be read`],
    ]),
    items.length > 0 &&
      disclosure("Entries that could not be read", h("ul", { class: "changes" }, items)),
  );
}
