// Calls the admin API with the token that this tab holds.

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
  const answer = await response.json().catch(() => null);
  if (response.ok && answer) return answer;
  if (answer?.error?.message) throw new ApiError(response.status, answer.error.message);
  throw new ApiError(null, `The gateway's answer (HTTP ${response.status}) cannot be read.`);
}

/** @type {() => Headers} */
function headers() {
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

let knownCurrency = "";

/**
 * Only a usage report names it. Amounts are still worth showing while reports are refused.
 * @type {() => Promise<string>}
 */
export async function currency() {
  const emptyReport = () => get("usage", { from: new Date().toISOString() }).catch(() => null);
  knownCurrency ||= (await emptyReport())?.currency ?? "";
  return knownCurrency;
}
