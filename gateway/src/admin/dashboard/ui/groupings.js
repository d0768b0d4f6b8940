// What the reports of cache misses and of costs can be grouped by.

import { keyLink, tenantLink } from "./links.js";
import { name } from "./parts.js";

export const GROUPINGS = [
  ["tenant", "Tenant"],
  ["key", "Key"],
  ["model", "Model"],
];

/**
 * The column that names a row of a report by tenant, key or model.
 * @type {(groupBy: string, tenant: string | null) => [string, (row: {name: string | null}) => Child]}
 */
export function groupColumn(groupBy, tenant) {
  if (groupBy === "key") return ["Key", (row) => keyLink(tenant, row.name)];
  return groupBy === "tenant"
    ? ["Tenant", (row) => tenantLink(row.name)]
    : ["Model", (row) => name(row.name)];
}
