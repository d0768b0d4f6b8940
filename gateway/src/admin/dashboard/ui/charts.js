// Charts in SVG. Positions are percentages, so they fit any width with nothing measured.

import { h, svg } from "../lib/dom.js";
import { card, disclosure } from "./parts.js";
import { table } from "./table.js";

/** @import { Format } from "../lib/format.js" */
/** @typedef {{label: string, tone: string, values: Figure[]}} Series */
/**
 * @typedef {object} Chart
 * @property {string} title
 * @property {string[]} labels One for each step.
 * @property {Series[]} series
 * @property {Format} format
 * @property {Format} [scaleFormat] A shorter one, for the scale.
 * @property {string} [across] What the labels are. The default is "Time".
 * @property {number} [top] The end of the scale, where it does not depend on the values.
 */

const GRID_LINES = 4;
const MAX_LABELS = 4;
const MAX_LABEL_CHARACTERS = 36;

/** @type {(share: number) => string} */
export const at = (share) => `${(share * 100).toFixed(3)}%`;

/** @type {(index: number, steps: number) => number} */
const middle = (index, steps) => (index + 0.5) / steps;

/**
 * The least of 1, 2 or 5 times a power of ten that covers `most` in so many steps.
 * @type {(most: number, steps: number) => number}
 */
export function roundStep(most, steps) {
  const least = (most || 1) / steps;
  const power = 10 ** Math.floor(Math.log10(least));
  return power * ([1, 2, 5].find((times) => times * power >= least) ?? 10);
}

/** @type {(series: {label: string, tone: string}[]) => Child} */
export function legend(series) {
  const entries = series.map(({ label, tone }) => h("span", { class: `key ${tone}` }, label));
  return h("span", { class: "legend" }, entries);
}

/** @type {(draw: (chart: Chart) => Child, chart: Chart) => Child} */
export function chartCard(draw, chart) {
  return card(chart.title, chart.series.length > 1 && legend(chart.series), draw(chart));
}

/**
 * Stacked counts.
 * @type {(chart: Chart) => Child}
 */
export function bars(chart) {
  const { labels, series } = chart;
  const below = (/** @type {number} */ layer, /** @type {number} */ index) =>
    series.slice(0, layer).reduce((sum, { values }) => sum + Math.max(values[index] ?? 0, 0), 0);
  const most = Math.max(0, ...labels.map((_, index) => below(series.length, index)));
  // Counts have no fractions, so their scale needs a whole step for each line.
  const isWhole = series.every(({ values }) =>
    values.every((value) => Number.isInteger(value ?? 0)),
  );
  return frame(chart, isWhole ? Math.max(most, GRID_LINES) : most, (top) =>
    series.map(({ tone, values }, layer) =>
      values.map((value, index) => {
        if (value === null || value <= 0) return null;
        const across = { x: at((index + 0.14) / labels.length), width: at(0.72 / labels.length) };
        const up = { y: at(1 - below(layer + 1, index) / top), height: at(value / top) };
        return svg("rect", { class: `bar ${tone}`, rx: 1, ...across, ...up });
      }),
    ),
  );
}

/** @type {(chart: Chart) => Child} */
export function lines(chart) {
  const most = Math.max(
    0,
    ...chart.series.flatMap(({ values }) => values.map((value) => value ?? 0)),
  );
  return frame(chart, most, (top) => chart.series.map((series) => line(series, top)).reverse());
}

/** @type {(series: Series, top?: number) => Child} */
export function sparkline(series, top) {
  const most = top ?? Math.max(...series.values.map((value) => value ?? 0));
  return svg("svg", { class: "spark", "aria-hidden": "true" }, line(series, most || 1, false));
}

/** @type {(label: string, share: number, tone: string, held?: number) => Child} */
export function meter(label, share, tone, held = 0) {
  const bar = (/** @type {string} */ style, /** @type {number} */ width) =>
    svg("rect", { class: style, width: at(Math.min(Math.max(width, 0), 1)), height: "100%" });
  const filled = svg("svg", {}, bar("bar faint", share + held), bar("bar", share));
  return h("div", { class: `meter ${tone}`, role: "img", "aria-label": label }, filled);
}

/**
 * A step with no value breaks the line, since nothing is known there.
 * @type {(series: Series, top: number, hasDots?: boolean) => Child}
 */
function line({ tone, values }, top, hasDots = true) {
  /** @type {{x: number, y: number}[][]} */
  const runs = [[]];
  values.forEach((value, index) => {
    if (value === null) runs.push([]);
    else runs[runs.length - 1].push({ x: middle(index, values.length), y: 1 - value / top });
  });
  const paths = runs
    .filter((run) => run.length > 1)
    .map((run) => {
      const through = run.map(({ x, y }) => `${(x * 100).toFixed(2)} ${(y * 100).toFixed(2)}`);
      const d = `M${through.join("L")}`;
      const area = `${d}V100H${(run[0].x * 100).toFixed(2)}Z`;
      return [svg("path", { class: "area", d: area }), svg("path", { class: "line", d })];
    });
  const dotted = runs.filter((run) => run.length === 1 || (hasDots && values.length <= 16));
  const dots = dotted.flat().map(({ x, y }) => svg("circle", { cx: at(x), cy: at(y), r: 3 }));
  const stretched = svg("svg", { viewBox: "0 0 100 100", preserveAspectRatio: "none" }, paths);
  return svg("g", { class: tone }, stretched, dots);
}

/** @type {(chart: Chart, most: number, draw: (top: number) => Child) => Child} */
function frame(chart, most, draw) {
  const { title, labels, scaleFormat = chart.format } = chart;
  const step = chart.top ? chart.top / GRID_LINES : roundStep(most, GRID_LINES);
  const steps = chart.top ? GRID_LINES : Math.ceil(most / step) || 1;
  const grid = Array.from({ length: steps + 1 }, (_, index) => {
    const y = at(1 - index / steps);
    const value = svg("text", { class: "scale", x: -8, y }, scaleFormat(index * step));
    return [svg("line", { class: "grid", x2: "100%", y1: y, y2: y }), value];
  });
  const every =
    labels.join("").length <= MAX_LABEL_CHARACTERS ? 1 : Math.ceil(labels.length / MAX_LABELS);
  const ticks = labels.map((label, index) => {
    const place = { x: at(middle(index, labels.length)), y: "100%", dy: 18 };
    return index % every === every >> 1 && svg("text", { class: "tick", ...place }, label);
  });
  const layers = [grid, ticks, draw(step * steps), labels.map((_, index) => readout(chart, index))];
  const plot = layers.map((layer) => svg("g", {}, layer));
  const picture = svg("svg", { role: "img", "aria-label": title }, plot);
  return [h("div", { class: "chart", "data-key": "chart" }, picture), values(chart)];
}

/**
 * The same figures for a keyboard, a finger or a screen reader, none of which can hover.
 * @type {(chart: Chart) => Child}
 */
function values({ labels, series, format, across = "Time" }) {
  const steps = [...labels.keys()].filter((index) => series.some(({ values }) => values[index]));
  /** @type {(series: Series) => Column<number>} */
  const column = ({ label, values }) => [label, (index) => format(values[index]), "number"];
  const grid = table(steps, [[across, (index) => labels[index]], ...series.map(column)]);
  return steps.length > 0 && disclosure("Values", h("div", { class: "values" }, grid));
}

/**
 * The style sheet shows it on hover, so it needs no state that a poll would have to keep.
 * @type {(chart: Chart, index: number) => Child}
 */
function readout({ labels, series, format }, index) {
  const figures = series.map(({ label, tone, values }) =>
    svg("tspan", { class: tone, dx: 10 }, `${label} ${format(values[index]) ?? "–"}`),
  );
  const column = { x: at(index / labels.length), width: at(1 / labels.length), height: "100%" };
  const words = svg("text", { x: "100%", y: -9 }, labels[index], figures);
  return svg("g", { class: "readout" }, svg("rect", column), words);
}
