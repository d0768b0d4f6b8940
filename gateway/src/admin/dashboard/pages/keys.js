// Keys, and the whole life of one.

import { createKey, editKey, revokeKey, rotateKey, setKeyDisabled } from "../forms/keys.js";
import {
  administers,
  caller,
  chosenTenant,
  controls,
  isAdmin,
  isOperator,
  ownTenants,
  seesAllOf,
} from "../lib/caller.js";
import { capitalised, count, dateAndClock } from "../lib/format.js";
import { lastList, noteList } from "../lib/places.js";
import { read } from "../lib/resources.js";
import { href, pick } from "../lib/route.js";
import { changes } from "../ui/changes.js";
import {
  choiceFilter,
  clearFilters,
  filters,
  searchFilter,
  tenantFilter,
  textFilter,
} from "../ui/filters.js";
import { keyState, keysTable } from "../ui/keys.js";
import { limitsInFull, refusalNotice } from "../ui/limits.js";
import { endUserLink, tenantLink } from "../ui/links.js";
import { SHORT_PAGE_SIZE, pager, paging } from "../ui/pager.js";
import {
  back,
  badge,
  button,
  card,
  chips,
  code,
  empty,
  facts,
  heading,
  loaded,
  name,
  note,
  pair,
  related,
} from "../ui/parts.js";
import { snippet } from "../ui/snippets.js";
import { MONTH_NOTE, monthTiles } from "../ui/spending.js";

const STATES = [["", "Any"], ["active"], ["disabled"], ["expired"], ["revoked"]];

/** @type {Page} */
export function keys(query) {
  const tenant = chosenTenant(query);
  const id = query.get("id");
  if (id) return one(id, tenant);
  noteList("keys");
  const wanted = { tenant, ...pick(query, ["search", "state", "owner"]) };
  const page = read("keys_list", {
    ...wanted,
    order: "newest",
    with_status: "true",
    ...paging(query, SHORT_PAGE_SIZE),
  });
  const isOwn = tenant !== null && !administers(tenant);
  const mayCreate = isAdmin() || (tenant !== null && ownTenants().includes(tenant));
  const list = (/** @type {ListWithStatus<Key>} */ found) =>
    found.total === 0
      ? empty(
          query.size > 0 ? "No key matches" : "No keys yet",
          "An app needs one to call the gateway.",
        )
      : card(
          "Newest first",
          MONTH_NOTE,
          keysTable(found, tenant ? ["tenant"] : []),
          pager(found, count(found.total)),
        );
  return [
    heading(
      "Keys",
      "A secret is shown once. Tacho keeps only its digest.",
      clearFilters(),
      mayCreate && button("New key", () => createKey(tenant, { isOwn }), "primary"),
    ),
    filters(
      searchFilter("Search", "A name, an owner or an id"),
      tenantFilter(tenant, ownTenants()),
      choiceFilter("State", "state", STATES),
      query.has("owner") && textFilter("Owner", "owner"),
    ),
    loaded(page, "The keys", list),
  ];
}

/** @type {(id: string, tenant: string | null) => Child} */
function one(id, tenant) {
  // The list has revoked keys too, which cannot be read by their id.
  const page = read("keys_list", { id, tenant, with_status: "true" });
  const key = page.data?.data[0];
  const title = key ? [name(key.name) ?? "Key", badge(keyState(key))] : "Key";
  const details = (/** @type {ListWithStatus<Key>} */ { status }) =>
    key
      ? body(key, status?.[id])
      : empty("There is no such key", "Or it is not one that you may see.");
  return [
    back("Keys", lastList("keys", { tenant })),
    heading(title, code(id), key && actions(key)),
    loaded(page, "The key", details),
  ];
}

/** @type {(key: Key) => Child} */
function actions(key) {
  if (key.revoked_at || !controls(key)) return null;
  return [
    administers(key.tenant) && [
      button("Edit", () => editKey(key)),
      button(key.disabled ? "Enable" : "Disable", () => setKeyDisabled(key, !key.disabled)),
    ],
    button("Rotate", () => rotateKey(key)),
    button("Revoke", () => revokeKey(key), "careful"),
  ];
}

/** @type {(key: Key, status: Status | undefined) => Child} */
function body(key, status) {
  const scope = { tenant: key.tenant, key_id: key.id };
  const isUsable = keyState(key) === "active" && controls(key);
  const others = seesAllOf(key.tenant)
    ? note("The limits of ", tenantLink(key.tenant), " apply as well.")
    : caller.name && note("Your own limits, and the tenant's, apply as well.");
  const limits = key.revoked_at
    ? note("It is revoked, which is final.")
    : status && [limitsInFull(key.limits, status), others];
  return [
    related(
      ["Requests", href("requests", scope)],
      ["Usage", href("usage", scope)],
      ["Cache misses", href("cache-misses", scope)],
      isUsable && [
        "Try it in the playground",
        href("playground", { tenant: key.tenant, key: key.id }),
      ],
      isOperator() && ["History", href("audit", { target: key.id })],
    ),
    !key.revoked_at && refusalNotice(status),
    monthTiles(status),
    pair("limits", card("Limits", null, limits), card("Settings", null, settings(key))),
    isUsable &&
      card(
        "Connect a client",
        null,
        loaded(read("keys_models", { id: key.id }), "The models", ({ data }) => snippet(data)),
      ),
  ];
}

/** @type {(key: Key) => Child} */
function settings(key) {
  const time = (/** @type {string | null} */ at) => at && dateAndClock(at);
  return facts([
    ["Tenant", tenantLink(key.tenant)],
    ["Owner", endUserLink(key.tenant, key.owner)],
    ["Models", key.models ? chips(key.models) || "None" : "All of its tenant's"],
    ["Priority", capitalised(key.priority)],
    ["Created", time(key.created_at)],
    ["Rotated", time(key.rotated_at)],
    ["Last used", time(key.last_used_at) ?? "Never"],
    ["Expires", time(key.expires_at) ?? "Never"],
    ["Revoked", time(key.revoked_at)],
    ["Metadata", changes(key.metadata)],
  ]);
}
