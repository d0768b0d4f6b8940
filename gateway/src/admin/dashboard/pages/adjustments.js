// Credits and charges beside the receipts.

import { createAdjustment, undoAdjustment } from "../forms/billing.js";
import { administeredTenants, chosenTenant, isAdmin } from "../lib/caller.js";
import { count, exactMoney, when } from "../lib/format.js";
import { read } from "../lib/resources.js";
import { filters, tenantFilter } from "../ui/filters.js";
import { endUserLink, keyLink, tenantLink } from "../ui/links.js";
import { isEmptyList, pager, paging } from "../ui/pager.js";
import { button, card, empty, heading, joined, loaded, name } from "../ui/parts.js";
import { remarked, table } from "../ui/table.js";

/** @type {Page} */
export function adjustments(query) {
  const tenant = chosenTenant(query, administeredTenants());
  const create =
    isAdmin() &&
    button("New adjustment", () => createAdjustment({ tenant: tenant ?? undefined }), "primary");
  const list = (/** @type {List<Adjustment>} */ page) =>
    isEmptyList(page)
      ? empty("No adjustments", "One gives a credit, or brings in a balance from elsewhere.")
      : card("Credits and charges", "Newest first", rows(page.data), pager(page));
  return [
    heading(
      "Adjustments",
      "A receipt is never edited. An adjustment counts at once, in reports and in budgets.",
      create,
    ),
    filters(tenantFilter(tenant, administeredTenants())),
    loaded(read("adjustments_list", { tenant, ...paging(query) }), "The adjustments", list),
  ];
}

/** @type {(adjustments: Adjustment[]) => Child} */
function rows(adjustments) {
  const about = (/** @type {Adjustment} */ { tenant, key_id: keyId, end_user: endUser, model }) =>
    remarked(tenantLink(tenant), [
      keyLink(tenant, keyId),
      endUserLink(tenant, endUser),
      name(model),
    ]);
  // The dashboard's own references only keep a second try from counting twice.
  const reference = (/** @type {Adjustment} */ row) =>
    !row.reference?.startsWith("dashboard-") && row.reference;
  return table(
    adjustments,
    [
      [
        "Counts at",
        (row) => remarked(when(row.at), row.corrects && `after ${row.corrects} was closed`),
      ],
      ["For", about],
      ["Reason", (row) => remarked(row.reason, joined([reference(row), row.id])), "prose"],
      ["By", (row) => remarked(name(row.actor), when(row.created_at))],
      ["Tokens", (row) => row.tokens !== 0 && count(row.tokens), "number"],
      ["Cost", (row) => Number(row.cost) !== 0 && exactMoney(row.cost), "number"],
      [
        "Actions",
        (row) => isAdmin() && button("Undo", () => undoAdjustment(row), "small", row.id),
        "buttons",
      ],
    ],
    (row) => row.id,
  );
}
