// Calls the admin API with the token that this tab holds, or else with the browser's session.

import { caller, token } from "./caller.js";
import { OPERATIONS } from "./operations.js";
import { queryString } from "./route.js";

const TIMEOUT_MS = 30_000;
/** For the few changes that can take minutes, such as a benchmark on a slow engine. */
export const LONG_TIMEOUT_MS = 600_000;

/**
 * @typedef {object} CallOptions
 * @property {object | Blob} [body] An object is sent as JSON.
 * @property {Record<string, string>} [headers]
 * @property {number} [timeoutMs]
 * @property {AbortSignal} [signal] It takes the place of the time-out.
 */

export class ApiError extends Error {
  /**
   * @param {number | null} status Null if no answer came, so that a change may or may not have been made.
   * @param {{message: string, code?: string, param?: string | null}} error
   * @param {string | null} [requestId]
   */
  constructor(status, { message, code, param }, requestId) {
    super(message);
    this.status = status;
    this.code = code ?? null;
    this.param = param ?? null;
    this.requestId = requestId ?? null;
  }
}

export const noAnswer = () => new ApiError(null, { message: "The gateway cannot be reached." });

/**
 * @template {Operation} Name
 * @param {Name} operation
 * @param {Query} [parameters] Those that its path does not name go into the query.
 * @param {CallOptions} [options]
 * @returns {Promise<Replies[Name]>}
 */
export async function call(operation, parameters, options) {
  const response = await send(operation, parameters, options);
  const body = response.status === 204 ? Promise.resolve({}) : response.json();
  return body.catch(() => Promise.reject(noAnswer()));
}

/**
 * Gives a successful response with its body unread.
 * @type {(operation: Operation, parameters?: Query, options?: CallOptions) => Promise<Response>}
 */
export async function send(operation, parameters = {}, options = {}) {
  const [method, template] = OPERATIONS[operation].split(" ");
  const { body, timeoutMs = TIMEOUT_MS, signal = AbortSignal.timeout(timeoutMs) } = options;
  const response = await fetch(url(template, parameters), {
    method,
    headers: headers(options.headers),
    body: body instanceof Blob ? body : body && JSON.stringify(body),
    signal,
    cache: "no-store",
  }).catch(() => Promise.reject(noAnswer()));
  if (response.ok) return response;
  const error = (await response.json().catch(() => null))?.error;
  if (typeof error?.message === "string") {
    throw new ApiError(response.status, error, response.headers.get("x-tacho-request-id"));
  }
  // A front proxy answers so when the gateway behind it does not.
  throw new ApiError(null, { message: `The answer (HTTP ${response.status}) cannot be read.` });
}

/**
 * It is relative, so that the dashboard works below a front proxy's prefix.
 * @type {(template: string, parameters: Query) => string}
 */
function url(template, parameters) {
  const query = { ...parameters };
  const path = template.slice(1).replace(/\{(\w+)\}/g, (_, name) => {
    const value = String(query[name]);
    delete query[name];
    // A browser would resolve these as steps in the path, and so call another route.
    if (/^\.{0,2}$/.test(value)) {
      throw new ApiError(404, { message: `A browser cannot address the name "${value}".` });
    }
    return encodeURIComponent(value);
  });
  return path + queryString(query);
}

/** @type {(more?: Record<string, string>) => Headers} */
function headers(more) {
  if (token.get() === null)
    return new Headers({ ...more, "x-tacho-csrf": caller.csrf_token ?? "" });
  try {
    return new Headers({
      ...more,
      authorization: `Bearer ${token.get()}`,
      "x-tacho-actor": "dashboard",
    });
  } catch {
    throw new ApiError(401, { message: "The token has characters that no header can carry." });
  }
}

/**
 * Names one change, so that the gateway can tell a second try from a second change.
 * `crypto.randomUUID` would do, but a page that is served by plain HTTP does not have it.
 * @type {() => string}
 */
export function uniqueName() {
  const bytes = [...crypto.getRandomValues(new Uint8Array(12))];
  return `dashboard-${bytes.map((byte) => byte.toString(16).padStart(2, "0")).join("")}`;
}

/** @type {() => Promise<SignInOptions>} */
export async function signInOptions() {
  const signal = AbortSignal.timeout(TIMEOUT_MS);
  const response = await fetch("auth/status", { signal }).catch(() => null);
  return response?.ok ? response.json() : { single_sign_on: false, has_session: false };
}
