// A tenant's end users, with what each has spent and may spend.

import { editEndUser, eraseEndUser } from "../forms/end-users.js";
import { administeredTenants, administers, chosenTenant } from "../lib/caller.js";
import { count, when } from "../lib/format.js";
import { lastList, noteList } from "../lib/places.js";
import { read } from "../lib/resources.js";
import { href } from "../lib/route.js";
import { amount } from "../ui/amounts.js";
import { filters, searchFilter, tenantFilter } from "../ui/filters.js";
import { limitsInBrief, limitsInFull, refusalNotice } from "../ui/limits.js";
import { endUserLink, tenantLink } from "../ui/links.js";
import { SHORT_PAGE_SIZE, pager, paging } from "../ui/pager.js";
import {
  back,
  badge,
  button,
  card,
  empty,
  heading,
  linkButton,
  loaded,
  name,
  note,
  related,
} from "../ui/parts.js";
import { SPENT_NOTE, spentTiles } from "../ui/spending.js";
import { remarked, table } from "../ui/table.js";

const TENANTS_OFFERED = 12;

/** @type {Page} */
export function endUsers(query) {
  const tenant = chosenTenant(query, administeredTenants());
  const id = query.get("id");
  if (tenant && id) return one(tenant, id);
  noteList("end-users");
  const create =
    tenant && administers(tenant) && button("New end user", () => editEndUser(tenant), "primary");
  return [
    heading("End users", "The people whom a tenant's requests name.", create),
    filters(
      tenantFilter(tenant, administeredTenants()),
      tenant && searchFilter("Search", "An end user's name"),
    ),
    tenant
      ? list(tenant, query)
      : loaded(read("tenants_list", { limit: TENANTS_OFFERED }), "The tenants", chooser),
  ];
}

/** @type {(page: List<Tenant>) => Child} */
function chooser({ data }) {
  const links = data.map((tenant) =>
    linkButton(tenant.name, href("end-users", { tenant: tenant.name })),
  );
  return empty(
    "Choose a tenant",
    "Each has end users of its own. Type any tenant's name above.",
    links,
  );
}

/** @type {(tenant: string, query: URLSearchParams) => Child} */
function list(tenant, query) {
  const search = query.get("search");
  const page = read("people_list", {
    name: tenant,
    search,
    with_status: "true",
    ...paging(query, SHORT_PAGE_SIZE),
  });
  return loaded(page, "The end users", (found) => {
    if (found.total === 0) {
      const advice = "A request names one with the header x-tacho-user, or with its field user.";
      // Someone past the tenant's bound is in no list, and can be opened and erased all the same.
      const open =
        search && linkButton("Open that exact name", href("end-users", { tenant, id: search }));
      return empty(search ? "No end user matches" : "No end users yet", advice, open);
    }
    const rows = table(
      found.data,
      [
        ["End user", (person) => endUserLink(tenant, person.id)],
        ["State", (person) => badge(person.disabled ? "disabled" : "active")],
        [
          "Limits",
          (person) =>
            remarked(
              limitsInBrief(person.limits ?? {}, found.status?.[person.id]),
              person.limits && "Their own",
            ),
          "limits",
        ],
        ["Last seen", (person) => person.last_seen_at && when(person.last_seen_at)],
        ["Tokens this month", (person) => count(person.spent.month.tokens), "number"],
        ["Cost this month", (person) => amount(person.spent.month.cost), "number"],
      ],
      (person) => person.id,
    );
    return card("By name", SPENT_NOTE, rows, pager(found, count(found.total)));
  });
}

/** @type {(tenant: string, id: string) => Child} */
function one(tenant, id) {
  const found = read("people_read", { name: tenant, id });
  const person = found.data;
  const actions = administers(tenant) && [
    person && button("Edit", () => editEndUser(tenant, person)),
    button("Erase", () => eraseEndUser(tenant, id), "careful"),
  ];
  const top = [
    back("End users", lastList("end-users", { tenant })),
    heading(
      [name(id), person?.disabled && badge("disabled")],
      ["An end user of ", tenantLink(tenant), "."],
      actions,
    ),
  ];
  if (found.error?.status === 404)
    return [
      top,
      empty("Nothing is known of this name", "No request has named it, or it was erased."),
    ];
  const status = read("people_status", { name: tenant, id });
  const scope = { tenant, end_user: id };
  const source =
    person &&
    (person.limits ? "Their own, in place of the tenant's" : "The tenant's, as for each end user");
  return [
    top,
    related(
      ["Requests", href("requests", scope)],
      ["Usage", href("usage", scope)],
      ["Their keys", href("keys", { tenant, owner: id })],
    ),
    refusalNotice(status.data),
    loaded(found, "What they have spent", (known) => [spentTiles(known), note(SPENT_NOTE)]),
    card(
      "Limits",
      source,
      loaded(status, "The limits", (standing) => limitsInFull(person?.limits ?? null, standing)),
    ),
  ];
}
