// Adjustments, closing a month, and updating the catalogue of prices.

import { ApiError, LONG_TIMEOUT_MS, call, uniqueName } from "../lib/api.js";
import { caller } from "../lib/caller.js";
import { h } from "../lib/dom.js";
import { count, counted, exactMoney } from "../lib/format.js";
import { href } from "../lib/route.js";
import { BROWSER_ZONE, monthIn } from "../lib/zones.js";
import { changes } from "../ui/changes.js";
import { disclosure, facts, name, note, notice } from "../ui/parts.js";
import { table } from "../ui/table.js";
import { ask, tell } from "./dialog.js";
import {
  FieldError,
  choiceField,
  form,
  moneyField,
  textField,
  timeField,
  wholeField,
  zoneField,
} from "./fields.js";

const DIRECTIONS = [
  ["", "Choose…"],
  ["credit", "Credit: lowers what is spent"],
  ["charge", "Charge: adds to what is spent"],
];
const MONTHS_OFFERED = 60;
const MAX_TENANTS_SHOWN = 10;

/**
 * `given` fills the form in, as for undoing an adjustment. Its amounts may have either sign.
 * @type {(given: Partial<Adjustment>) => void}
 */
export function createAdjustment(given) {
  const signs = new Set([Math.sign(Number(given.cost ?? 0)), Math.sign(given.tokens ?? 0)]);
  const hasBothSigns = signs.has(1) && signs.has(-1);
  const known = signs.has(1) ? "charge" : signs.has(-1) ? "credit" : null;
  const direction = choiceField("Kind", DIRECTIONS, known, { isRequired: true });
  // A credit of a negative amount would be a charge, so a sign is taken only where the two differ.
  const size = (/** @type {string} */ amount) => (hasBothSigns ? amount : amount.replace("-", ""));
  const least = hasBothSigns ? Number.MIN_SAFE_INTEGER : 0;
  const cost = moneyField(
    `Cost, ${caller.currency}`,
    Number(given.cost) ? size(given.cost ?? "") : null,
    { isSigned: hasBothSigns },
  );
  const fields = form({
    tenant: textField("Tenant", given.tenant, {
      isRequired: true,
      attributes: { list: "tenants" },
    }),
    cost,
    tokens: wholeField("Tokens", Number(size(String(given.tokens ?? 0))) || null, { min: least }),
    reason: textField("Reason", given.reason, { isRequired: true }),
    key_id: textField("Key id", given.key_id, {
      hint: "It then counts in that key's budgets too.",
    }),
    end_user: textField("End user", given.end_user),
    model: textField("Model", given.model, { attributes: { list: "models" } }),
    at: timeField("Counts at", given.at, "Empty for now."),
    reference: textField("Reference", given.reference, {
      hint: "Your own name for it. A tenant cannot have two with the same.",
    }),
  });
  const ownReference = uniqueName();
  ask({
    title: "New adjustment",
    action: "Add adjustment",
    content: [
      fields.show("tenant"),
      direction.element,
      h("div", { class: "row" }, fields.show("cost", "tokens")),
      fields.show("reason"),
      disclosure(
        "More settings",
        h(
          "div",
          { class: "fields" },
          fields.show("key_id", "end_user", "model", "at", "reference"),
        ),
      ),
    ],
    async run() {
      const { cost: money, tokens, reference, ...rest } = fields.read();
      const isCredit = direction.read() === "credit";
      if (!Number(money) && !tokens) {
        throw new FieldError(cost.element.getElementsByTagName("input")[0], "or Tokens is needed");
      }
      const body = {
        ...rest,
        ...(money && { cost: isCredit ? negated(money) : money }),
        ...(tokens && { tokens: isCredit ? -tokens : tokens }),
        reference: reference ?? ownReference,
      };
      await call("adjustments_create", {}, { body }).catch((error) => {
        if (reference || !(error instanceof ApiError && error.code === "already_exists"))
          throw error;
        const message =
          "Your earlier try was added, with the values that it had. It is in the list, and was not added again.";
        throw new ApiError(400, { message });
      });
      return "The adjustment is added.";
    },
  });
}

/** @type {(amount: string) => string} */
const negated = (amount) => (amount.startsWith("-") ? amount.slice(1) : `-${amount}`);

/**
 * An adjustment is never edited, so it is undone by its opposite. The reference keeps that from being done twice.
 * @type {(adjustment: Adjustment) => void}
 */
export function undoAdjustment({ id, tenant, key_id, end_user, model, at, tokens, cost }) {
  const opposite = {
    tokens: -tokens,
    cost: negated(cost),
    reason: `Undoes ${id}`,
    reference: `undo-${id}`,
  };
  createAdjustment({ tenant, key_id, end_user, model, at, ...opposite });
}

/**
 * `zone` is that of the latest statement, if there is one.
 * @type {(zone?: string) => void}
 */
export function closeMonth(zone = BROWSER_ZONE) {
  const months = Array.from({ length: MONTHS_OFFERED }, (_, index) => [monthIn(zone, -index)]);
  const fields = form({
    month: choiceField("Month", months, monthIn(zone, -1)),
    tz: zoneField("Time zone", zone),
  });
  ask({
    title: "Close a month",
    action: "Preview",
    content: [h("p", {}, "Nothing is closed until you have seen the totals."), fields.show()],
    async run() {
      const body = fields.read();
      const close = (/** @type {boolean} */ isDryRun) =>
        call(
          "statements_create",
          {},
          { body: { ...body, dry_run: isDryRun }, timeoutMs: LONG_TIMEOUT_MS },
        );
      const preview = await close(true);
      const content = statementPreview(preview);
      if (Date.parse(preview.to) > Date.now()) {
        return () =>
          tell(`${preview.month} so far`, [note("It can be closed once it has ended."), content]);
      }
      return () =>
        ask({
          title: `Close ${preview.month}?`,
          action: "Close month",
          isDangerous: true,
          content: [
            h("p", {}, "A statement never changes, and a month is closed only once."),
            content,
          ],
          async run() {
            location.assign(href("statements", { id: (await close(false)).month }));
            return "The month is closed.";
          },
        });
    },
  });
}

/** @type {(statement: Statement) => Child} */
function statementPreview({ total, tenants, tz, currency }) {
  const unpriced = tenants.reduce((sum, tenant) => sum + tenant.unpriced_requests, 0);
  const largest = tenants
    .toSorted((a, b) => Number(b.total) - Number(a.total))
    .slice(0, MAX_TENANTS_SHOWN);
  return [
    unpriced > 0 &&
      notice("warn", `${counted(unpriced, "request")} had no price, and cannot be billed.`),
    facts([
      ["Total", exactMoney(total, currency)],
      ["Tenants", count(tenants.length)],
      ["Time zone", tz],
    ]),
    largest.length > 0 &&
      table(largest, [
        ["Largest tenants", (tenant) => name(tenant.tenant)],
        ["Total", (tenant) => exactMoney(tenant.total, currency), "number"],
      ]),
  ];
}

/** @type {() => void} */
export function updateCatalog() {
  const update = (/** @type {boolean} */ isDryRun) =>
    call("catalog_update", {}, { body: { dry_run: isDryRun }, timeoutMs: LONG_TIMEOUT_MS });
  ask({
    title: "Update the catalogue",
    action: "Show the changes",
    content: h(
      "p",
      {},
      "Tacho reads the source again. No price changes until you have seen what would.",
    ),
    async run() {
      const found = await update(true);
      return () =>
        ask({
          title: "Use these prices?",
          action: "Update prices",
          isWide: true,
          content: catalogChanges(found),
          run: async () =>
            `The catalogue is updated, and ${counted((await update(false)).models.length, "price")} changed.`,
        });
    },
  });
}

/** @type {(found: CatalogChanges) => Child} */
function catalogChanges({ added, removed, changed, kept, models }) {
  return [
    h(
      "p",
      {},
      `Entries: ${count(added)} new, ${count(changed)} changed and ${count(removed)} gone.`,
    ),
    kept.length > 0 &&
      notice(
        "warn",
        `These are in use but have lost their price, so they stay as they were: ${kept.join(", ")}.`,
      ),
    models.length === 0
      ? note("No model that this gateway serves changes its price.")
      : table(models, [
          ["Model", (model) => name(model.model)],
          ["Engine", (model) => name(model.upstream)],
          ["Rates", (model) => changes(model.changes), "prose"],
        ]),
  ];
}
