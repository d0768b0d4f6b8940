// Who changed what.

import { when } from "../lib/format.js";
import { read } from "../lib/resources.js";
import { pick } from "../lib/route.js";
import { changes } from "../ui/changes.js";
import { choiceFilter, clearFilters, filters, textFilter } from "../ui/filters.js";
import { keyLink, requestLink, tenantLink } from "../ui/links.js";
import { isEmptyList, pager, paging } from "../ui/pager.js";
import { card, empty, heading, loaded, name } from "../ui/parts.js";
import { remarked, table } from "../ui/table.js";

const ACTIONS = new Map([
  ["tenant.create", "Created a tenant"],
  ["tenant.update", "Changed a tenant"],
  ["tenant.delete", "Deleted a tenant"],
  ["key.create", "Created a key"],
  ["key.adopt", "Adopted a key"],
  ["key.update", "Changed a key"],
  ["key.rotate", "Rotated a key"],
  ["key.revoke", "Revoked a key"],
  ["key.chat", "Used a key in the playground"],
  ["end_user.update", "Changed an end user"],
  ["end_user.erase", "Erased an end user"],
  ["adjustment.create", "Added an adjustment"],
  ["statement.create", "Closed a month"],
  ["catalog.update", "Updated the catalogue"],
  ["price.change", "Changed a price"],
  ["upstream.drain", "Drained an engine"],
  ["upstream.resume", "Resumed an engine"],
  ["benchmark.run", "Ran a benchmark"],
  ["request.stop", "Stopped a request"],
  ["config.reload", "Reloaded the configuration"],
]);

/** @type {Page} */
export function audit(query) {
  const page = read("activity_audit", {
    ...pick(query, ["target", "actor", "action"]),
    ...paging(query),
  });
  const list = (/** @type {List<AuditEntry>} */ found) =>
    isEmptyList(found)
      ? empty("No entry matches", "A filter must be the whole name or id.")
      : card("Changes", "Newest first", rows(found.data), pager(found));
  return [
    heading(
      "Audit trail",
      "Who changed what. Only the name of someone who had signed in is verified.",
      clearFilters(),
    ),
    filters(
      textFilter("Target", "target", { list: "tenants" }),
      textFilter("Actor", "actor"),
      choiceFilter("Action", "action", [["", "Any"], ...ACTIONS]),
    ),
    loaded(page, "The audit trail", list),
  ];
}

/** @type {(entry: AuditEntry) => Child} */
function target({ action, target }) {
  const [kind] = action.split(".");
  if (kind === "key") return keyLink(null, target);
  if (kind === "request") return requestLink(target, name(target));
  return ["tenant", "end_user", "adjustment"].includes(kind) ? tenantLink(target) : name(target);
}

/**
 * The details that the entry's other columns do not already tell.
 * @type {(entry: AuditEntry) => Record<string, unknown>}
 */
function news({ details, target }) {
  const isNew = (/** @type {[string, unknown]} */ [key, value]) =>
    value !== target && !["actor", "created_at", "closed_at"].includes(key);
  return Object.fromEntries(Object.entries(details ?? {}).filter(isNew));
}

/** @type {(entries: AuditEntry[]) => Child} */
function rows(entries) {
  return table(
    entries,
    [
      ["Time", (entry) => when(entry.at)],
      ["Actor", (entry) => remarked(name(entry.actor), entry.verified && "signed in")],
      ["Action", (entry) => ACTIONS.get(entry.action) ?? entry.action],
      ["Target", target],
      ["Details", (entry) => changes(news(entry)), "prose"],
    ],
    (entry) => String(entry.id),
  );
}
