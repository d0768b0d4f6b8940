// A tenant's end users, with what each has spent.

import { get } from "./api.js";
import { h, submitted } from "./dom.js";
import { count, money, when } from "./format.js";
import { badge, card, name, table } from "./parts.js";
import { filter, href } from "./route.js";

const PAGE_SIZE = 25;

/** @type {(tenant: string, path: string, search: string | null, currency: string) => Promise<Child>} */
export async function endUsersCard(tenant, path, search, currency) {
  /** @type {List<EndUser>} */
  const page = await get(`${path}/end-users`, { search, limit: PAGE_SIZE });
  if (page.data.length === 0 && !search) return null;
  const onsubmit = (/** @type {Event} */ event) =>
    filter("tenants", { name: tenant, search: submitted(event).search });
  const box = {
    name: "search",
    value: search,
    "aria-label": "End user",
    placeholder: "Find by name",
  };
  const finder = h(
    "form",
    { class: "finder", onsubmit },
    h("input", { ...box, autocomplete: "off" }),
  );
  const link = (/** @type {EndUser} */ { id }) =>
    h("a", { href: href("requests", { tenant, end_user: id }) }, name(id));
  const grid = table(
    page.data,
    [
      ["End user", link, "wide"],
      ["State", (person) => person.disabled && badge("disabled")],
      ["Last seen", (person) => person.last_seen_at && when(person.last_seen_at), "minor"],
      ["Tokens this month", (person) => count(person.spent.month.tokens), "number minor"],
      ["Cost this month", (person) => money(person.spent.month.cost, currency), "number"],
    ],
    (person) => person.id,
  );
  const note = page.next
    ? `The first ${PAGE_SIZE}, by name.`
    : page.data.length === 0 && "None has that name.";
  return card("End users", finder, grid, note && h("p", { class: "note" }, note));
}
