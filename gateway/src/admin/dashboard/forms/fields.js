// The fields of dialogs. Each reads itself as the API takes it, or says what is wrong beside itself.

import { h } from "../lib/dom.js";
import { count } from "../lib/format.js";
import { NumberError, parseDecimal, parseWhole } from "../lib/numbers.js";
import { BROWSER_ZONE, ZONES, instantOf, wallClock } from "../lib/zones.js";
import { dropdown } from "../ui/filters.js";

/** @typedef {HTMLInputElement | HTMLSelectElement | HTMLTextAreaElement} Control */
/**
 * @typedef {object} Options
 * @property {string} [hint]
 * @property {boolean} [isRequired]
 * @property {Attributes} [attributes]
 */

export class FieldError extends Error {
  /**
   * @param {Control} control
   * @param {string} problem What follows the field's label in a sentence.
   */
  constructor(control, problem) {
    super(`${control.dataset.label} ${problem}.`);
    this.control = control;
  }
}

let fieldsMade = 0;

/**
 * An empty field reads as null.
 * @template Value
 * @param {string} label
 * @param {Control} control
 * @param {(text: string) => Value} parse
 * @param {Options} options
 * @returns {Field<Value | null> & {control: Control}}
 */
export function field(label, control, parse, { hint, isRequired } = {}) {
  const id = `field-${++fieldsMade}`;
  control.id = id;
  control.dataset.label = label;
  control.required = Boolean(isRequired);
  control.setAttribute("aria-describedby", `${id}-hint ${id}-problem`);
  const element = h(
    "div",
    { class: "field" },
    h("label", { for: id }, label),
    control,
    h("small", { id: `${id}-hint` }, hint),
    h("small", { id: `${id}-problem`, class: "problem" }),
  );
  const read = () => {
    const text = control.value.trim();
    if (control.validity.badInput) throw new FieldError(control, "is not complete");
    if (text === "" && isRequired) throw new FieldError(control, "is needed");
    try {
      return text === "" ? null : parse(text);
    } catch (error) {
      throw error instanceof NumberError ? new FieldError(control, error.message) : error;
    }
  };
  return { element, control, read };
}

/** @type {(value: string | number | null | undefined, options?: Options) => HTMLInputElement} */
export function input(value, options) {
  return h("input", { value, autocomplete: "off", ...options?.attributes });
}

/** @type {(label: string, value?: string | null, options?: Options) => Field<string | null> & {control: Control}} */
export function textField(label, value, options) {
  return field(label, input(value, options), (text) => text, options);
}

/** @type {(label: string, value?: Figure, options?: Options & {min?: number, max?: number}) => Field<Figure>} */
export function wholeField(label, value, options) {
  return field(label, input(count(value), options), (text) => parseWhole(text, options), options);
}

/** @type {(label: string, value?: string | null, options?: Options & {isSigned?: boolean}) => Field<string | null>} */
export function moneyField(label, value, options) {
  // What the gateway has stored is not in doubt, even if it looks like a number with a thousands mark.
  const parse = (/** @type {string} */ text) =>
    text === value ? text : parseDecimal(text, options);
  return field(label, input(value, options), parse, options);
}

/** @type {(label: string, choices: string[][], value?: string | null, options?: Options) => Field<string | null> & {control: Control}} */
export function choiceField(label, choices, value, options) {
  return field(label, dropdown(choices, value, {}), (text) => text, options);
}

/** @type {(label: string, value: string, options?: Options) => Field<string | null>} */
export function zoneField(label, value, options) {
  return choiceField(
    label,
    ZONES.map((zone) => [zone]),
    value,
    options,
  );
}

/**
 * It is typed in the browser's zone.
 * @type {(label: string, value: string | null | undefined, hint: string) => Field<string | null>}
 */
export function timeField(label, value, hint) {
  const shown = value && wallClock(Date.parse(value), BROWSER_ZONE).slice(0, 16);
  const control = input(shown, { attributes: { type: "datetime-local" } });
  const parse = (/** @type {string} */ text) => {
    const ms = instantOf(text, BROWSER_ZONE);
    if (text === shown) return value ?? null;
    if (Number.isNaN(ms)) throw new FieldError(control, "is not a time");
    return new Date(ms).toISOString();
  };
  return field(label, control, parse, { hint: `${hint} In ${BROWSER_ZONE}.` });
}

/** @type {(label: string, isChecked: boolean) => Field<boolean> & {element: HTMLElement}} */
export function checkField(label, isChecked) {
  const control = h("input", { type: "checkbox", checked: isChecked });
  return { element: h("label", { class: "check" }, control, label), read: () => control.checked };
}

/**
 * Null allows every model, and an empty list allows none.
 * @type {(models: string[] | null, all: string) => Field<string[] | null>}
 */
export function modelsField(models, all) {
  const scope = choiceField(
    "Models",
    [
      ["", all],
      ["some", "Only those listed"],
    ],
    models && "some",
  );
  const names = h("textarea", { rows: 3 }, models?.join("\n"));
  const split = (/** @type {string} */ text) =>
    text.split(/[\n,]/).flatMap((name) => name.trim() || []);
  const list = field("Allowed models", names, split, {
    hint: "A name or a pattern, such as claude-*, on each line.",
  });
  const showList = () => (list.element.hidden = !scope.read());
  scope.control.addEventListener("change", showList);
  showList();
  return {
    element: h("div", { class: "fields" }, scope.element, list.element),
    read: () => (scope.read() ? (list.read() ?? []) : null),
  };
}

/**
 * A browser rounds a whole number of more than 15 digits or so, such as an id from another system.
 * @type {(value: unknown) => boolean}
 */
function hasLongNumber(value) {
  if (typeof value === "number") return Math.abs(value) > Number.MAX_SAFE_INTEGER;
  return typeof value === "object" && Object.values(value ?? {}).some(hasLongNumber);
}

/** @type {(metadata: object) => Field<object | null>} */
export function metadataField(metadata) {
  if (hasLongNumber(metadata)) {
    const element = h(
      "p",
      { class: "note" },
      "Its metadata has a number too long for a browser to keep, so only the API can change it.",
    );
    return { element, read: () => metadata };
  }
  const written = Object.keys(metadata).length > 0 && JSON.stringify(metadata, null, 2);
  const control = h("textarea", { rows: 3, spellcheck: "false" }, written);
  const parse = (/** @type {string} */ text) => {
    let value;
    try {
      value = JSON.parse(text);
    } catch {
      // The message below serves for this fault too.
    }
    if (!value || !text.startsWith("{"))
      throw new FieldError(control, 'must be a JSON object, such as {"team": "search"}');
    if (hasLongNumber(value))
      throw new FieldError(
        control,
        "has a number too long for a browser to keep. Put it in quotes",
      );
    return value;
  };
  return field("Metadata", control, parse, {
    hint: "Your own notes, as a JSON object of up to 4 KiB.",
  });
}

/**
 * The fields of one object, by their names in the API.
 * @param {Record<string, Field<any> | null | false>} all
 */
export function form(all) {
  const fields = Object.entries(all).flatMap(([name, each]) => (each ? [{ name, ...each }] : []));
  // The API names the field that it refuses, and this leads to it.
  for (const { name, element } of fields) element.dataset.param = name;
  const read = () => Object.fromEntries(fields.map(({ name, read }) => [name, read()]));
  return {
    /** @type {(...names: string[]) => Child} Those that are named, or else all. */
    show: (...names) =>
      fields
        .filter(({ name }) => names.length === 0 || names.includes(name))
        .map(({ element }) => element),
    read,
  };
}
