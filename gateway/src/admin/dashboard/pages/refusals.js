// The latest requests that were turned away, and why.

import { administeredTenants, chosenTenant } from "../lib/caller.js";
import { noteList } from "../lib/places.js";
import { read } from "../lib/resources.js";
import { clearFilters, filters, tenantFilter, textFilter } from "../ui/filters.js";
import { isEmptyList, pager, paging } from "../ui/pager.js";
import { card, code, empty, heading, loaded, name } from "../ui/parts.js";
import { rowLink } from "../ui/receipts.js";
import { remarked, table } from "../ui/table.js";

/** @type {Page} */
export function refusals(query) {
  noteList("refusals");
  const tenant = chosenTenant(query, administeredTenants());
  const page = read("activity_refusals", { tenant, code: query.get("code"), ...paging(query) });
  const list = (/** @type {List<Refusal>} */ found) =>
    isEmptyList(found)
      ? empty("No recent refusal", "The overview counts older ones too.")
      : card("Refused requests", "Newest first", rows(found.data), pager(found));
  return [
    heading(
      "Refusals",
      "The latest 1,000 since the gateway started. They have no receipt, and cost nothing.",
      clearFilters(),
    ),
    filters(tenantFilter(tenant, administeredTenants()), textFilter("Error code", "code")),
    loaded(page, "The refusals", list),
  ];
}

/** @type {(refusals: Refusal[]) => Child} */
function rows(refusals) {
  return table(
    refusals,
    [
      ["Time", (refusal) => rowLink(refusal, refusal.at)],
      ["Answer", (refusal) => code(`${refusal.status} ${refusal.code}`)],
      ["Tenant", (refusal) => remarked(name(refusal.tenant), name(refusal.end_user))],
      ["Model", (refusal) => name(refusal.model)],
      ["Why", (refusal) => refusal.message, "prose"],
    ],
    (refusal) => refusal.id,
  );
}
