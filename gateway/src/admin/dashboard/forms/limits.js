// The fields for rates and budgets, and for those of each end user, model and tag.

import { caller } from "../lib/caller.js";
import { h } from "../lib/dom.js";
import { count } from "../lib/format.js";
import { NumberError, parseDecimal, parseWhole } from "../lib/numbers.js";
import { BUDGET_PERIODS } from "../ui/limits.js";
import { button, disclosure, note } from "../ui/parts.js";
import {
  FieldError,
  checkField,
  choiceField,
  field,
  form,
  input,
  textField,
  wholeField,
} from "./fields.js";

/** @type {(limits: Limits) => Field<Limits>} */
export function limitsField(limits) {
  const own = plainLimitsField(limits);
  const perEndUser = plainLimitsField(limits.per_end_user ?? {});
  const perModel = namedLimitsField(limits.per_model, "model");
  const perTag = namedLimitsField(limits.per_tag, "tag");
  /** @type {(title: string, isUsed: unknown, ...content: Child[]) => Child} */
  const part = (title, isUsed, ...content) => {
    const folded = disclosure(title, h("div", { class: "fields" }, content));
    folded.open = Boolean(isUsed);
    return folded;
  };
  const nameless = note("Requests that name no end user count together as one.");
  const element = h(
    "fieldset",
    {},
    h("legend", {}, "Limits"),
    own.element,
    part("For each end user", limits.per_end_user, nameless, perEndUser.element),
    part("By model", limits.per_model, perModel.element),
    part("By tag", limits.per_tag, perTag.element),
  );
  const read = () => ({
    ...own.read(),
    ...withoutEmpty({
      per_end_user: perEndUser.read(),
      per_model: perModel.read(),
      per_tag: perTag.read(),
    }),
  });
  return { element, read };
}

/**
 * Limits that have no parts of their own.
 * @type {(limits: Limits) => Field<Limits>}
 */
export function plainLimitsField(limits) {
  const options = { min: 1, attributes: { placeholder: "No limit" } };
  const rates = form({
    requests_per_minute: wholeField("Requests a minute", limits.requests_per_minute, options),
    tokens_per_minute: wholeField("Tokens a minute", limits.tokens_per_minute, options),
    concurrency: wholeField("Requests at once", limits.concurrency, options),
  });
  const budgets = repeated(limits.budgets ?? [], budgetField, "budget");
  return {
    element: h(
      "div",
      { class: "fields" },
      h("div", { class: "row" }, rates.show()),
      budgets.element,
    ),
    read: () => withoutEmpty({ ...rates.read(), budgets: budgets.read() }),
  };
}

/** @type {(budget?: Budget) => Field<Budget>} */
function budgetField(budget) {
  const stored = budget?.cost ?? count(budget?.tokens);
  // There is no default, since 25 tokens and a million dollars are both easy to set by mistake.
  const units = [
    ["", "Choose…"],
    ["cost", caller.currency],
    ["tokens", "Tokens"],
  ];
  const knownUnit = budget && (typeof budget.cost === "string" ? "cost" : "tokens");
  const unit = choiceField("Unit", units, knownUnit, { isRequired: true });
  const parseAmount = (/** @type {string} */ text) => {
    if (unit.read() === "tokens") return parseWhole(text);
    return text === budget?.cost ? text : parseDecimal(text);
  };
  const amount = field("Amount", input(stored), parseAmount, { isRequired: true });
  const per = choiceField("Period", Object.entries(BUDGET_PERIODS), budget?.per ?? "month");
  const usual = { attributes: { placeholder: asPercent(caller.warn_at) } };
  const warnAt = field(
    "Warn at, %",
    input(budget?.warn_at && asPercent(budget.warn_at), usual),
    parseShare,
  );
  const enforce = checkField("Refuse requests once it is spent", budget?.enforce !== false);
  const countCached = checkField("Count cached input", budget?.count_cached !== false);
  const needsPrice = note("Under a budget in money, a model with no price is refused.");
  const followUnit = () => {
    countCached.element.hidden = unit.control.value !== "tokens";
    /** @type {HTMLElement} */ (needsPrice).hidden = unit.control.value !== "cost";
  };
  unit.control.addEventListener("change", followUnit);
  followUnit();
  const row = h("div", { class: "row" }, amount.element, unit.element, per.element, warnAt.element);
  const read = () => {
    const isTokens = unit.read() === "tokens";
    const written = withoutEmpty({
      [isTokens ? "tokens" : "cost"]: amount.read(),
      per: per.read(),
      warn_at: warnAt.read(),
      enforce: enforce.read() && null,
      count_cached: (!isTokens || countCached.read()) && null,
    });
    return /** @type {Budget} */ (written);
  };
  return {
    element: h("div", { class: "fields" }, row, enforce.element, countCached.element, needsPrice),
    read,
  };
}

/** @type {(share: number) => string} */
const asPercent = (share) => String(Number((share * 100).toFixed(4)));

/** @type {(text: string) => number} */
function parseShare(text) {
  const percent = Number(text.replace("%", "").replace(",", "."));
  if (!(percent >= 0.1 && percent <= 100)) throw new NumberError("must be from 0.1 to 100");
  return Number((percent / 100).toFixed(6));
}

/** @type {(known: Record<string, Limits> | undefined, kind: "model" | "tag") => Field<Record<string, Limits>>} */
function namedLimitsField(known, kind) {
  /** @param {[string, Limits]} [entry] */
  const make = ([name, limits] = ["", {}]) => {
    const attributes = kind === "model" ? { list: "models" } : { placeholder: "team=search" };
    const named = textField(kind === "model" ? "Model" : "Tag", name, {
      isRequired: true,
      attributes,
    });
    const own = plainLimitsField(limits);
    return {
      element: h("div", { class: "fields" }, named.element, own.element),
      read: () => ({ control: named.control, name: named.read() ?? "", limits: own.read() }),
    };
  };
  const list = repeated(Object.entries(known ?? {}), make, kind);
  const read = () => {
    const all = new Map();
    for (const { control, name, limits } of list.read()) {
      if (all.has(name)) throw new FieldError(control, "is given twice");
      if (kind === "tag" && !name.includes("="))
        throw new FieldError(control, "must be NAME=VALUE");
      all.set(name, limits);
    }
    return Object.fromEntries(all);
  };
  return { element: list.element, read };
}

/**
 * A list of fields that the user can add to and take from.
 * @template Item, Value
 * @param {Item[]} items
 * @param {(item?: Item) => Field<Value>} make
 * @param {string} noun
 * @returns {Field<Value[]>}
 */
function repeated(items, make, noun) {
  /** @type {Set<Field<Value>>} */
  const fields = new Set();
  const add = (/** @type {Item | undefined} */ item) => {
    const made = make(item);
    const remove = () => {
      fields.delete(made);
      box.remove();
      adder.focus();
    };
    const box = h(
      "div",
      { class: "item", role: "group", "aria-label": noun },
      made.element,
      button(`Remove this ${noun}`, remove, "small"),
    );
    fields.add(made);
    adder.before(box);
    return box;
  };
  const onclick = () => add(undefined).querySelector("input")?.focus();
  const adder = h("button", { type: "button", class: "small", onclick }, `Add a ${noun}`);
  const element = h("div", { class: "fields" }, adder);
  for (const item of items) add(item);
  return { element, read: () => [...fields].map(({ read }) => read()) };
}

/** @type {(members: Record<string, unknown>) => object} */
function withoutEmpty(members) {
  const isSet = (/** @type {[string, unknown]} */ [, value]) =>
    value !== null && !(typeof value === "object" && Object.keys(value).length === 0);
  return Object.fromEntries(Object.entries(members).filter(isSet));
}
