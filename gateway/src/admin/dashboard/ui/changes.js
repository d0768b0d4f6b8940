// What a change did or would do, as the audit trail, `apply` and the catalogue tell it.

import { h } from "../lib/dom.js";
import { spaced } from "../lib/format.js";

/**
 * @param {unknown} value
 * @returns {value is {from: unknown, to: unknown}}
 */
function isChange(value) {
  const keys = typeof value === "object" ? Object.keys(value ?? {}) : [];
  return keys.length === 2 && keys.includes("from") && keys.includes("to");
}

/** @type {(value: unknown) => string} */
function written(value) {
  if (value === null || value === undefined) return "none";
  if (typeof value !== "object") return String(value);
  if (Array.isArray(value)) return value.length > 0 ? `[${value.map(written).join("; ")}]` : "[]";
  if (isChange(value)) return `${written(value.from)} → ${written(value.to)}`;
  const members = Object.entries(value).map(
    ([key, member]) => `${spaced(key)}: ${written(member)}`,
  );
  return members.length > 0 ? `{${members.join(", ")}}` : "none";
}

/**
 * A member is a value, or `{from, to}`. With `isNew`, there was nothing before.
 * @type {(details: Record<string, any> | null, isNew?: boolean) => Child}
 */
export function changes(details, isNew = false) {
  const lines = Object.entries(details ?? {}).flatMap(([key, value]) => {
    const text = written(isNew && isChange(value) ? value.to : value);
    if (text === "none") return [];
    return h("li", {}, h("span", { class: "note" }, `${spaced(key)} `), h("bdi", {}, text));
  });
  return lines.length > 0 && h("ul", { class: "changes" }, lines);
}
