// Saves what the user has changed on top of what is stored by then, so that an edit does not undo another's.

import { ApiError } from "../lib/api.js";
import { spaced } from "../lib/format.js";

/** @typedef {Record<string, any>} Settings */

/** @type {(value: unknown) => boolean} */
const isObject = (value) => typeof value === "object" && value !== null && !Array.isArray(value);

/** @type {(a: any, b: any) => boolean} */
function isSame(a, b) {
  if (typeof a !== "object" || typeof b !== "object" || !a || !b) return a === b;
  return Object.keys({ ...a, ...b }).every((key) => isSame(a[key], b[key]));
}

/**
 * `opened` is the object as the form first showed it. The function that this gives takes the object as it
 * is now, and gives the fields to send.
 * @type {(opened: Settings, read: () => Settings) => (current: Settings) => Settings}
 */
export function editsTo(opened, read) {
  const before = read();
  return (current) => {
    const after = read();
    const changed = Object.keys(after).filter((name) => !isSame(before[name], after[name]));
    const merge = (/** @type {string} */ name) =>
      merged(name, [opened[name], before[name], after[name], current[name]]);
    return Object.fromEntries(changed.map((name) => [name, merge(name)]));
  };
}

/**
 * Objects are merged member by member. A list, such as the budgets, is one value.
 * @type {(name: string, versions: any[]) => unknown}
 */
function merged(name, versions) {
  const [opened, before, after, current] = versions;
  if (isSame(before, after)) return current;
  if (isSame(opened, current) || isSame(after, current)) return after;
  if (!versions.every(isObject)) {
    const message = `The setting "${spaced(name)}" has been changed since you opened this. Cancel, and look at it again.`;
    throw new ApiError(409, { message });
  }
  const keys = Object.keys({ ...before, ...after, ...current });
  const members = keys.map((key) => [
    key,
    merged(
      key,
      versions.map((version) => version[key]),
    ),
  ]);
  return Object.fromEntries(members.filter(([, value]) => value !== undefined));
}
