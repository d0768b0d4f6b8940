// Budgets that have reached the share at which they warn, or their end.

import { administeredTenants, chosenTenant } from "../lib/caller.js";
import { h } from "../lib/dom.js";
import { count, counted, exactMoney, percent, when } from "../lib/format.js";
import { read } from "../lib/resources.js";
import { filters, tenantFilter } from "../ui/filters.js";
import { budgetInWords } from "../ui/limits.js";
import { endUserLink, keyLink, tenantLink } from "../ui/links.js";
import { isEmptyList, pager, paging } from "../ui/pager.js";
import { card, empty, heading, loaded, name } from "../ui/parts.js";
import { remarked, table } from "../ui/table.js";

/** @type {Page} */
export function warnings(query) {
  const tenant = chosenTenant(query, administeredTenants());
  const list = (/** @type {List<Warning>} */ page) =>
    isEmptyList(page)
      ? empty(
          "No budget has warned",
          "Each does so once a period at its share, and again when all is spent.",
        )
      : card("Warnings", "Newest first", rows(page.data), pager(page));
  return [
    heading("Budget warnings", "The amounts are as they were at the time."),
    filters(tenantFilter(tenant, administeredTenants())),
    loaded(read("activity_warnings", { tenant, ...paging(query) }), "The warnings", list),
  ];
}

/** @type {(warnings: Warning[]) => Child} */
function rows(warnings) {
  const whose = (/** @type {Warning} */ { tenant, key_id: keyId, end_user: endUser, model, tag }) =>
    remarked(tenantLink(tenant), [
      keyLink(tenant, keyId),
      endUserLink(tenant, endUser),
      name(model),
      name(tag),
    ]);
  const period = (/** @type {Warning} */ { resets_at: end }) =>
    end && `${Date.parse(end) > Date.now() ? "resets" : "was reset"} ${when(end)}`;
  const webhook = (/** @type {Warning} */ { delivered_at: at, attempts }) =>
    at
      ? `Delivered ${when(at)}`
      : attempts > 0 && `Not delivered in ${counted(attempts, "try", "tries")}`;
  return table(
    warnings,
    [
      ["Time", (row) => when(row.at)],
      [
        "Reached",
        (row) =>
          h("span", { class: `badge ${row.share >= 1 ? "bad" : "warn"}` }, percent(row.share)),
      ],
      ["Whose", whose],
      ["Budget", (row) => remarked(budgetInWords(row.budget), period(row))],
      [
        "Spent",
        ({ spent }) => (typeof spent === "string" ? exactMoney(spent) : `${count(spent)} tokens`),
        "number",
      ],
      ["Webhook", webhook],
    ],
    (row) => row.id,
  );
}
