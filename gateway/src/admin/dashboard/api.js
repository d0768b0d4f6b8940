// Calls the admin API with the token that this tab holds, or else with the browser's session.

import { search } from "./route.js";

const TOKEN = "tacho-admin-token";
const PATIENCE_MS = 30_000;

export class ApiError extends Error {
  /**
   * @param {number | null} status Null if the gateway did not answer.
   * @param {string} message
   */
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

/** @type {Caller | null} */
let caller = null;

export const token = {
  get: () => sessionStorage.getItem(TOKEN),
  set: (/** @type {string} */ value) => sessionStorage.setItem(TOKEN, value.trim()),
  forget: () => sessionStorage.removeItem(TOKEN),
};

/** @type {(method: string, path: string, body?: object) => Promise<any>} */
export async function call(method, path, body) {
  const request = { method, headers: headers(), body: body && JSON.stringify(body) };
  const signal = AbortSignal.timeout(PATIENCE_MS);
  const response = await fetch(`admin/v1/${path}`, { ...request, signal, cache: "no-store" }).catch(
    () => Promise.reject(new ApiError(null, "The gateway cannot be reached.")),
  );
  const answer = response.status === 204 ? {} : await response.json().catch(() => null);
  if (response.ok && answer) return answer;
  if (answer?.error?.message) throw new ApiError(response.status, answer.error.message);
  throw new ApiError(null, `The gateway's answer (HTTP ${response.status}) cannot be read.`);
}

/** @type {() => Headers} */
function headers() {
  if (token.get() === null) return new Headers({ "x-tacho-csrf": caller?.csrf_token ?? "" });
  try {
    return new Headers({ authorization: `Bearer ${token.get()}`, "x-tacho-actor": "dashboard" });
  } catch {
    throw new ApiError(401, "The token has characters that no header can carry.");
  }
}

/** @type {(path: string, query?: Query) => Promise<any>} */
export function get(path, query = {}) {
  return call("GET", path + search(query));
}

/** @type {(path: string, query?: Query) => Promise<any[]>} */
export async function all(path, query = {}) {
  const rows = [];
  let after = null;
  do {
    /** @type {List<unknown>} */
    const page = await get(path, { ...query, limit: 1000, after });
    rows.push(...page.data);
    after = page.next;
  } while (after);
  return rows;
}

/**
 * Asks who is calling, since a reload of the gateway may have changed their roles.
 * @type {() => Promise<Caller>}
 */
export async function identify() {
  return (caller = /** @type {Caller} */ (await get("me")));
}

/** @type {() => Promise<string>} */
export async function currency() {
  return (caller ?? (await identify())).currency;
}

/**
 * Whether the caller may see every tenant, and the engines.
 * @type {() => boolean}
 */
export function isOperator() {
  return Boolean(caller?.role);
}

/**
 * The tenants in which the caller has a role of that tenant alone.
 * @type {() => Record<string, string>}
 */
export function ownTenants() {
  return caller?.tenants ?? {};
}

/** @type {() => Promise<SignInOptions>} */
export async function signInOptions() {
  const response = await fetch("auth/status", { signal: AbortSignal.timeout(PATIENCE_MS) }).catch(
    () => null,
  );
  return response?.ok ? response.json() : { single_sign_on: false, has_session: false };
}
