// Links to the things that many pages name. What the caller may not open is plain text.

import { isOperator, seesAllOf } from "../lib/caller.js";
import { href } from "../lib/route.js";
import { code, link, name } from "./parts.js";

/** @type {(tenant: string | null | undefined) => Child} */
export function tenantLink(tenant) {
  if (!tenant) return null;
  return seesAllOf(tenant) ? link(href("tenants", { name: tenant }), name(tenant)) : name(tenant);
}

/** @type {(tenant: string | null | undefined, id: string) => string} */
const keyHref = (tenant, id) => href("keys", { tenant: isOperator() ? null : tenant, id });

/**
 * Receipts also have `jwt` and `anonymous` as the ids of keys, and those have no page.
 * @type {(tenant: string | null | undefined, id: string | null | undefined, title?: string | null) => Child}
 */
export function keyLink(tenant, id, title) {
  const text = title ? name(title) : code(id);
  return id?.startsWith("key_") ? link(keyHref(tenant, id), text) : text;
}

/** @type {(tenant: string | null | undefined, id: string | null | undefined) => Child} */
export function endUserLink(tenant, id) {
  if (!(id && tenant && seesAllOf(tenant)) || ["(other)", "(erased)"].includes(id)) return name(id);
  return link(href("end-users", { tenant, id }), name(id));
}

/** @type {(id: string, text?: Child) => Child} */
export function requestLink(id, text = code(id)) {
  return link(href("requests", { id }), text);
}
