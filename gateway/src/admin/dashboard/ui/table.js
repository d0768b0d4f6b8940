// Tables. On a narrow screen the style sheet turns each row into a block, so that nothing is off screen.

import { h } from "../lib/dom.js";
import { DASH } from "./parts.js";

/**
 * A column in which nothing is known is left out.
 * @template Row
 * @param {Row[]} rows
 * @param {Column<Row>[]} columns
 * @param {(row: Row) => string} [key] Keeps focus on its row when others come before it.
 * @returns {Child}
 */
export function table(rows, columns, key) {
  const shown = columns
    .map(([title, cell, style]) => ({ title, style, cells: rows.map(cell) }))
    .filter(({ cells }) => cells.some(Boolean));
  const head = shown.map(({ title, style }) =>
    h("th", { class: style, scope: "col" }, h("span", {}, title)),
  );
  const body = rows.map((row, index) => {
    const line = shown.map(({ title, cells, style = "" }) => {
      const content = cells[index];
      const attributes = { class: content ? style : `${style} unknown`, "data-label": title };
      return h("td", attributes, h("div", {}, content || (style !== "buttons" && DASH)));
    });
    return h("tr", { "data-key": key?.(row) }, line);
  });
  const grid = h("table", {}, h("thead", {}, h("tr", {}, head)), h("tbody", {}, body));
  // A table that scrolls sideways must be reachable by keyboard, which its links see to if it has any.
  const tabindex = grid.querySelector("a, button") ? null : 0;
  const width = shown.length > 4 ? "many-columns" : "";
  return h("div", { class: `table ${width}`, tabindex, "data-key": "table" }, grid);
}

/**
 * A value with a remark below it.
 * @type {(value: Child, remark: Child) => Child}
 */
export function remarked(value, remark) {
  return value && [value, remark && h("small", {}, remark)];
}
