// Who is using this tab, and what their roles allow. The gateway decides; this only chooses what is offered.

const TOKEN = "tacho-admin-token";

/** @type {Caller} */
const NOBODY = {
  name: null,
  role: null,
  tenants: {},
  csrf_token: null,
  currency: "",
  warn_at: 1,
  base_url: "",
};

export let caller = NOBODY;

/** @type {(known: Caller | null) => void} */
export function setCaller(known) {
  caller = known ?? NOBODY;
}

/**
 * Whether someone was known, and this is another person, session or set of roles.
 * @type {(known: Caller) => boolean}
 */
export function isAnotherCaller(known) {
  const identity = (/** @type {Caller} */ { name, role, tenants, csrf_token }) =>
    JSON.stringify([name, role, tenants, csrf_token]);
  return caller !== NOBODY && identity(known) !== identity(caller);
}

export const token = {
  get: () => sessionStorage.getItem(TOKEN),
  set: (/** @type {string} */ value) => sessionStorage.setItem(TOKEN, value.trim()),
  forget: () => sessionStorage.removeItem(TOKEN),
};

/** Whether the caller may see every tenant, and the engines. */
export const isOperator = () => caller.role !== null;

/** Whether the caller may change anything. */
export const isAdmin = () => caller.role === "admin";

/** The tenants in which the caller has a role of that tenant alone. */
export const ownTenants = () => Object.keys(caller.tenants);

export const administeredTenants = () =>
  ownTenants().filter((tenant) => caller.tenants[tenant] === "tenant_admin");

/**
 * Whether the caller may see all of a tenant, and not only their own part.
 * @type {(tenant: string) => boolean}
 */
export const seesAllOf = (tenant) => isOperator() || administeredTenants().includes(tenant);

/**
 * Whether the caller may change a tenant's keys and end users, and stop its requests.
 * @type {(tenant: string) => boolean}
 */
export const administers = (tenant) => isAdmin() || administeredTenants().includes(tenant);

/**
 * Whether the caller may rotate, revoke and try a key.
 * @type {(key: Key) => boolean}
 */
export const controls = ({ tenant, owner }) =>
  administers(tenant) || (ownTenants().includes(tenant) && owner === caller.name);

/**
 * The tenant that a page is about. Only an operator may ask about all at once, which is null.
 * @type {(query: URLSearchParams, offered?: string[]) => string | null}
 */
export function chosenTenant(query, offered = ownTenants()) {
  return query.get("tenant") ?? (isOperator() ? null : (offered[0] ?? null));
}
