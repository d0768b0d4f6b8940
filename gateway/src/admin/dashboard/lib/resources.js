// What pages have read from the admin API, kept fresh while it is on screen.
//
// A page asks for what it needs each time it is drawn, and is drawn again when an answer comes. Each
// call succeeds, fails and is repeated on its own, so a slow or failing one holds up nothing else.

import { ApiError, call } from "./api.js";
import { redraw } from "./route.js";

const USUAL_INTERVAL_MS = 3000;
/** For reports that read many rows. */
export const SLOW_INTERVAL_MS = 15_000;
/** For what does not change once it is there. */
export const SETTLED_INTERVAL_MS = 600_000;
// An answer that is slow to make is asked for less often, since the gateway has other work.
const WAIT_PER_LOAD_TIME = 10;
const MAX_WAIT_MS = 60_000;
// Those that have left the screen are kept, so that Back shows a list at once and at its old place.
const MAX_KEPT = 40;

/**
 * @typedef {object} Entry
 * @property {any} data
 * @property {ApiError | null} error
 * @property {string | null} loadedAt
 * @property {number} dueAt
 * @property {boolean} isLoading
 * @property {boolean} isOutdated Whether it has never been asked for, or not since a change.
 */

/** @type {Map<string, Entry>} The least recently used come first. */
const entries = new Map();
/** @type {Set<Entry>} */
const onScreen = new Set();
let timer = 0;

export const polling = { isPaused: false };

/**
 * @template {Operation} Name
 * @param {Name} operation
 * @param {Query} [parameters]
 * @param {{period?: MovingParameters, intervalMs?: number | ((data: Replies[Name]) => number)}} [options]
 * @returns {Resource<Replies[Name]>}
 */
export function read(operation, parameters = {}, { period, intervalMs = USUAL_INTERVAL_MS } = {}) {
  const key = JSON.stringify([operation, parameters, period?.key]);
  const entry = entries.get(key) ?? newEntry();
  entries.delete(key);
  entries.set(key, entry);
  onScreen.add(entry);
  const isDue = entry.isOutdated || (isPolling() && entry.dueAt <= performance.now());
  if (isDue && !entry.isLoading) {
    load(entry, () => call(operation, { ...parameters, ...period?.parameters() }), intervalMs);
  }
  return entry;
}

/** @type {() => Entry} */
function newEntry() {
  return { data: null, error: null, loadedAt: null, dueAt: 0, isLoading: false, isOutdated: true };
}

const isPolling = () => !polling.isPaused && !document.hidden;

/** @type {(entry: Entry, ask: () => Promise<unknown>, intervalMs: number | ((data: any) => number)) => Promise<void>} */
async function load(entry, ask, intervalMs) {
  const began = performance.now();
  entry.isLoading = true;
  entry.isOutdated = false;
  // After a failure, even what seldom changes is soon asked for again.
  let waitMs = Math.min(
    typeof intervalMs === "number" ? intervalMs : USUAL_INTERVAL_MS,
    SLOW_INTERVAL_MS,
  );
  try {
    entry.data = await ask();
    entry.error = null;
    entry.loadedAt = new Date().toISOString();
    waitMs = typeof intervalMs === "number" ? intervalMs : intervalMs(entry.data);
  } catch (error) {
    if (!(error instanceof ApiError)) throw error;
    entry.error = error;
    // What is gone, or no longer the caller's to see, must not stay on screen.
    if (error.status !== null && error.status < 500) entry.data = null;
  } finally {
    entry.isLoading = false;
    const bySpeed = Math.min((performance.now() - began) * WAIT_PER_LOAD_TIME, MAX_WAIT_MS);
    entry.dueAt = performance.now() + Math.max(waitMs, bySpeed);
    if (onScreen.has(entry)) redraw();
  }
}

/**
 * Runs one drawing of the screen, and plans the next for when something that it read is due.
 * @type {(draw: () => void) => void}
 */
export function track(draw) {
  clearTimeout(timer);
  onScreen.clear();
  draw();
  for (const [key, entry] of entries) {
    if (entries.size > MAX_KEPT && !onScreen.has(entry)) entries.delete(key);
  }
  const due = [...onScreen].filter((entry) => !entry.isLoading).map((entry) => entry.dueAt);
  const waitMs = Math.min(Math.min(...due) - performance.now(), MAX_WAIT_MS);
  if (isPolling()) timer = setTimeout(redraw, waitMs);
}

/** Whether something on screen has had no answer yet. */
export const isWaiting = () => [...onScreen].some((entry) => !entry.data && !entry.error);

export const hasFailures = () =>
  [...onScreen].some((entry) => entry.error && entry.error.status !== 404);

/**
 * After a change, which may have touched anything.
 * @type {() => void}
 */
export function refreshAll() {
  for (const [key, entry] of entries) {
    if (onScreen.has(entry)) entry.isOutdated = true;
    else entries.delete(key);
  }
  redraw();
}

/** @type {() => void} */
export function forgetAll() {
  entries.clear();
  onScreen.clear();
}
