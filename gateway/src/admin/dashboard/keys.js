// A tenant's keys: listing, creating and revoking them.

import { all, call, isOperator } from "./api.js";
import { budgets, budgetsOf } from "./budgets.js";
import { ask, tell } from "./dialog.js";
import { h } from "./dom.js";
import { count, day, money } from "./format.js";
import { badge, button, card, empty, field, name, table } from "./parts.js";
import { href } from "./route.js";

/**
 * With an `owner`, it has that person's keys alone, and makes new ones for them.
 * @type {(tenant: string, usage: Usage[], currency: string, owner: string | null) => Promise<Child>}
 */
export async function keysCard(tenant, usage, currency, owner) {
  /** @type {Key[]} */
  const keys = await all("keys", { tenant, owner });
  const create = button("New key", () => createKey(tenant, owner), "primary");
  if (keys.length === 0) {
    return card(
      "Keys",
      null,
      empty("No keys yet", "An app needs one to call the gateway.", create),
    );
  }
  const used = new Map(usage.map((row) => [row.key_id, row]));
  const rows = await Promise.all(
    keys.map(async (key) => ({
      ...key,
      standings: key.revoked_at ? [] : await budgetsOf(`keys/${key.id}`, key),
    })),
  );
  const link = (/** @type {Key} */ { id }) =>
    h(
      "a",
      { href: href("requests", { tenant: isOperator() ? null : tenant, key_id: id }) },
      h("code", {}, id),
    );
  const hasBudgets = rows.some((key) => key.standings.length > 0);
  const grid = table(
    rows.reverse(),
    [
      ["Name", (key) => name(key.name)],
      ["Id", link, rows.every((key) => key.name) ? "minor" : ""],
      ["Owner", (key) => !owner && name(key.owner), "minor"],
      ["State", (key) => badge(state(key))],
      ["Created", (key) => day(key.created_at), "minor"],
      ["Last used", (key) => key.last_used_at && day(key.last_used_at), "minor"],
      ["Expires", (key) => key.expires_at && day(key.expires_at), "minor"],
      ["Budgets", (key) => hasBudgets && budgets(key.standings, currency)],
      ["Requests", (key) => count(used.get(key.id)?.requests ?? 0), "number minor"],
      ["Cost", (key) => money(used.get(key.id)?.cost, currency), "number minor"],
      ["", (key) => !key.revoked_at && button("Revoke", () => revoke(key), "small"), "number"],
    ],
    (key) => key.id,
  );
  return card("Keys", create, grid);
}

/** @type {(key: Key) => string} */
function state(key) {
  if (key.revoked_at) return "revoked";
  if (key.expires_at && Date.parse(key.expires_at) <= Date.now()) return "expired";
  return key.disabled ? "disabled" : "active";
}

/** @type {(tenant: string, owner: string | null) => void} */
function createKey(tenant, owner) {
  const rate = { name: "rate", type: "number", min: 1, placeholder: "No limit of its own" };
  ask({
    title: "New key",
    action: "Create key",
    content: [
      h("p", {}, "Its requests are billed to ", h("strong", {}, name(tenant)), "."),
      field("Name", h("input", { name: "name", placeholder: "Optional", autocomplete: "off" })),
      field("Requests a minute", h("input", rate)),
    ],
    async run({ name, rate }) {
      const limits = rate ? { requests_per_minute: Number(rate) } : {};
      showSecret((await call("POST", "keys", { tenant, owner, name: name || null, limits })).key);
    },
  });
}

/** @type {(secret: string) => void} */
function showSecret(secret) {
  const shown = h("code", { class: "secret" }, secret);
  const onclick = async () => {
    try {
      await navigator.clipboard.writeText(secret);
      copy.textContent = "Copied";
    } catch {
      // A page served by plain HTTP from another machine has no clipboard.
      getSelection()?.selectAllChildren(shown);
      copy.textContent = "Selected";
    }
  };
  const copy = h("button", { type: "button", onclick }, "Copy");
  tell("Copy the key now", [
    h("p", {}, "It is shown only this once. Tacho keeps nothing but its digest."),
    h("div", { class: "row" }, shown, copy),
  ]);
}

/** @type {(key: Key) => void} */
function revoke(key) {
  const which = h("strong", {}, name(key.name ?? key.id));
  ask({
    title: "Revoke this key?",
    action: "Revoke key",
    isDangerous: true,
    content: h("p", {}, "New requests with ", which, " will be refused. This cannot be undone."),
    run: () => call("DELETE", `keys/${key.id}`),
  });
}
