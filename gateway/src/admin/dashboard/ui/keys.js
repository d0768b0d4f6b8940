// Keys as the rows of a table.

import { count, day, when } from "../lib/format.js";
import { limitsInBrief } from "./limits.js";
import { keyLink } from "./links.js";
import { badge, code, name } from "./parts.js";
import { monthColumns } from "./spending.js";
import { remarked, table } from "./table.js";

/** @type {(key: Key) => "active" | "disabled" | "expired" | "revoked"} */
export function keyState(key) {
  if (key.revoked_at) return "revoked";
  if (key.expires_at && Date.parse(key.expires_at) <= Date.now()) return "expired";
  return key.disabled ? "disabled" : "active";
}

/**
 * `hidden` names what every row would repeat.
 * @type {(page: ListWithStatus<Key>, hidden?: ("tenant" | "owner")[]) => Child}
 */
export function keysTable({ data, status }, hidden = []) {
  const statusOf = (/** @type {Key} */ key) => status?.[key.id];
  const whose = (/** @type {Key} */ key) => {
    const [first, second] = [
      !hidden.includes("tenant") && name(key.tenant),
      !hidden.includes("owner") && name(key.owner),
    ].filter(Boolean);
    return remarked(first, second);
  };
  const state = (/** @type {Key} */ key) =>
    remarked(
      badge(keyState(key)),
      keyState(key) === "active" && key.expires_at && `until ${day(key.expires_at)}`,
    );
  const limits = (/** @type {Key} */ key) =>
    !key.revoked_at &&
    remarked(
      limitsInBrief(key.limits, statusOf(key)),
      key.models && `Models: ${count(key.models.length)} allowed`,
    );
  return table(
    data,
    [
      ["Key", (key) => remarked(keyLink(key.tenant, key.id, key.name), key.name && code(key.id))],
      [hidden.includes("tenant") ? "Owner" : "Tenant", whose],
      ["State", state],
      ["Limits", limits, "limits"],
      ["Last used", (key) => (key.last_used_at ? when(key.last_used_at) : "Never")],
      ...monthColumns(statusOf).slice(1),
    ],
    (key) => key.id,
  );
}
