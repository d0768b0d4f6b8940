// Tenants, and how each stands against its limits.

import { createAdjustment } from "../forms/billing.js";
import { createKey } from "../forms/keys.js";
import { applyFile, createTenant, deleteTenant, editTenant } from "../forms/tenants.js";
import { administers, isAdmin, isOperator } from "../lib/caller.js";
import { count, day } from "../lib/format.js";
import { lastList, noteList } from "../lib/places.js";
import { read } from "../lib/resources.js";
import { href } from "../lib/route.js";
import { changes } from "../ui/changes.js";
import { filters, searchFilter } from "../ui/filters.js";
import { keysTable } from "../ui/keys.js";
import { limitsInBrief, limitsInFull, refusalNotice } from "../ui/limits.js";
import { tenantLink } from "../ui/links.js";
import { SHORT_PAGE_SIZE, pager, paging } from "../ui/pager.js";
import {
  back,
  blank,
  button,
  card,
  chips,
  empty,
  facts,
  heading,
  linkButton,
  loaded,
  pair,
  name,
  related,
} from "../ui/parts.js";
import { MONTH_NOTE, monthColumns, monthTiles } from "../ui/spending.js";
import { table } from "../ui/table.js";

const KEYS_SHOWN = 10;

/** @type {Page} */
export function tenants(query) {
  const chosen = query.get("name");
  if (chosen) return one(chosen);
  noteList("tenants");
  const search = query.get("search");
  const page = read("tenants_list", {
    search,
    with_status: "true",
    ...paging(query, SHORT_PAGE_SIZE),
  });
  const actions = isAdmin() && [
    button("Apply a file", applyFile),
    button("New tenant", () => createTenant(), "primary"),
  ];
  const list = (/** @type {ListWithStatus<Tenant>} */ found) => {
    if (found.total === 0 && search)
      return empty("No tenant matches", "The search looks for a part of the name.");
    if (found.total === 0)
      return empty("No tenants yet", "Create one, then give it a key to call the gateway with.");
    return card("Usage and budgets", MONTH_NOTE, rows(found), pager(found, count(found.total)));
  };
  return [
    heading("Tenants", "A tenant is whoever is billed, and owns keys.", actions),
    filters(searchFilter("Search", "A tenant's name")),
    loaded(page, "The tenants", list),
  ];
}

/** @type {(page: ListWithStatus<Tenant>) => Child} */
function rows({ data, status }) {
  const statusOf = (/** @type {Tenant} */ tenant) => status?.[tenant.name];
  return table(
    data,
    [
      ["Tenant", (tenant) => tenantLink(tenant.name)],
      ["Limits", (tenant) => limitsInBrief(tenant.limits, statusOf(tenant)), "limits"],
      ...monthColumns(statusOf),
    ],
    (tenant) => tenant.name,
  );
}

/** @type {(chosen: string) => Child} */
function one(chosen) {
  const found = read("tenants_read", { name: chosen });
  const tenant = found.data;
  const actions = tenant &&
    isAdmin() && [
      button("Edit", () => editTenant(tenant)),
      button("Adjust", () => createAdjustment({ tenant: chosen })),
      button("Delete", () => deleteTenant(tenant), "careful"),
    ];
  const top = [
    back("Tenants", lastList("tenants")),
    heading(name(chosen), tenant && `Created ${day(tenant.created_at)}.`, actions),
  ];
  if (found.error?.status === 404) {
    const usage =
      isOperator() && linkButton("Its usage", href("usage", { tenant: chosen, period: "all" }));
    return [
      top,
      empty(
        "There is no such tenant",
        "If it was deleted, its usage is still in the reports.",
        usage,
      ),
    ];
  }
  const status = read("tenants_status", { name: chosen });
  const scope = { tenant: chosen };
  const limits = (/** @type {Status} */ standing) =>
    tenant && limitsInFull(tenant.limits, standing);
  return [
    top,
    related(
      ["Traffic", href("overview", scope)],
      ["Requests", href("requests", scope)],
      ["Usage", href("usage", { ...scope, tz: tenant?.timezone })],
      ["End users", href("end-users", scope)],
      ["Adjustments", href("adjustments", scope)],
      ["Warnings", href("warnings", scope)],
      isOperator() && ["History", href("audit", { target: chosen })],
    ),
    refusalNotice(status.data),
    monthTiles(status.data ?? undefined),
    pair(
      "limits",
      card("Limits", null, loaded(status, "The limits", limits)),
      card("Settings", null, loaded(found, "The settings", settings)),
    ),
    keysCard(chosen),
  ];
}

/** @type {(tenant: Tenant) => Child} */
function settings(tenant) {
  return facts([
    ["Time zone", tenant.timezone],
    ["Models", tenant.models ? chips(tenant.models) || "None" : "All"],
    ["External upstreams", tenant.allow_external ? "Allowed" : "Never"],
    ["Weight", count(tenant.weight)],
    ["Metadata", changes(tenant.metadata)],
  ]);
}

/** @type {(tenant: string) => Child} */
function keysCard(tenant) {
  const page = read("keys_list", {
    tenant,
    order: "newest",
    with_status: "true",
    limit: KEYS_SHOWN,
  });
  const all =
    page.data?.next && linkButton(`All ${count(page.data.total)} keys`, href("keys", { tenant }));
  const create = administers(tenant) && button("New key", () => createKey(tenant), "primary");
  const list = (/** @type {ListWithStatus<Key>} */ found) =>
    found.total === 0
      ? blank("No keys yet. An app needs one to call the gateway.")
      : keysTable(found, ["tenant"]);
  return card("Keys", [all, create], loaded(page, "The keys", list));
}
