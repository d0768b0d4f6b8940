// Creating, changing and deleting tenants, one at a time or from a file.

import { LONG_TIMEOUT_MS, call } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { counted, spaced } from "../lib/format.js";
import { href } from "../lib/route.js";
import { BROWSER_ZONE } from "../lib/zones.js";
import { changes } from "../ui/changes.js";
import { code, disclosure, name, note, notice } from "../ui/parts.js";
import { table } from "../ui/table.js";
import { ask } from "./dialog.js";
import { editsTo } from "./edits.js";
import {
  FieldError,
  checkField,
  field,
  form,
  input,
  metadataField,
  modelsField,
  textField,
  wholeField,
  zoneField,
} from "./fields.js";
import { limitsField } from "./limits.js";

const MAX_DIFFERENCES_SHOWN = 200;

/** @type {(tenant: Omit<Tenant, "name" | "created_at">, isNew: boolean) => {content: Child, read: () => Record<string, any>}} */
function tenantForm(tenant, isNew) {
  const fields = form({
    name:
      isNew &&
      textField("Name", null, {
        isRequired: true,
        hint: "It cannot be changed, or ever used again.",
      }),
    timezone: zoneField("Time zone", tenant.timezone, {
      hint: "Its budgets' days and months begin in this zone.",
    }),
    limits: limitsField(tenant.limits),
    models: modelsField(tenant.models, "All"),
    allow_external: checkField("Its requests may go to external upstreams", tenant.allow_external),
    weight: wholeField("Weight", tenant.weight, {
      min: 1,
      max: 65_535,
      isRequired: true,
      hint: "Its share of an engine while tenants queue for it.",
    }),
    metadata: metadataField(tenant.metadata),
  });
  const more = h(
    "div",
    { class: "fields" },
    fields.show("models", "allow_external", "weight", "metadata"),
  );
  return {
    content: [fields.show("name", "timezone", "limits"), disclosure("More settings", more)],
    read: fields.read,
  };
}

/** @type {(tenant: Tenant) => void} */
const openTenant = (tenant) => location.assign(href("tenants", { name: tenant.name }));

/** @type {(then?: (tenant: Tenant) => void) => void} */
export function createTenant(then = openTenant) {
  const defaults = {
    timezone: BROWSER_ZONE,
    limits: {},
    models: null,
    allow_external: true,
    weight: 1,
    metadata: {},
  };
  const { content, read } = tenantForm(defaults, true);
  ask({
    title: "New tenant",
    action: "Create tenant",
    isWide: true,
    content,
    async run() {
      const made = await call("tenants_create", {}, { body: read() });
      return () => then(made);
    },
  });
}

/** @type {(tenant: Tenant) => void} */
export function editTenant(tenant) {
  const fields = tenantForm(tenant, false);
  const edits = editsTo(tenant, fields.read);
  ask({
    title: "Edit tenant",
    action: "Save",
    isWide: true,
    content: fields.content,
    async run() {
      const body = edits(await call("tenants_read", { name: tenant.name }));
      await call("tenants_update", { name: tenant.name }, { body });
      return "The tenant is saved.";
    },
  });
}

/**
 * Guards what cannot be undone against a slip of the hand.
 * @type {(expected: string) => Field<unknown>}
 */
export function confirmationField(expected) {
  const control = input(null);
  const check = (/** @type {string} */ text) => {
    if (text !== expected.trim()) throw new FieldError(control, "does not match");
  };
  return field("The name", control, check, { isRequired: true, hint: "Type it to confirm." });
}

/** @type {(tenant: Tenant) => void} */
export function deleteTenant(tenant) {
  const confirmation = confirmationField(tenant.name);
  ask({
    title: "Delete this tenant?",
    action: "Delete tenant",
    isDangerous: true,
    content: [
      h(
        "p",
        {},
        "Every key of ",
        h("strong", {}, name(tenant.name)),
        " is revoked. Its receipts stay, and its name can never be used again.",
      ),
      confirmation.element,
    ],
    async run() {
      confirmation.read();
      await call("tenants_delete", { name: tenant.name });
      location.assign(href("tenants"));
      return "The tenant is deleted.";
    },
  });
}

/** @type {() => void} */
export function applyFile() {
  const chooser = h("input", { type: "file", accept: ".toml" });
  const file = field("File", chooser, () => chooser.files?.[0], { isRequired: true });
  const prune = checkField(
    "Also delete the tenants, and revoke the keys, that the file lacks",
    false,
  );
  ask({
    title: "Apply a file",
    action: "Show the changes",
    content: [
      h(
        "p",
        {},
        "The TOML that ",
        code("tacho apply"),
        " reads. Nothing changes until you have seen what would.",
      ),
      file.element,
      prune.element,
    ],
    async run() {
      const chosen = /** @type {File} */ (file.read());
      // The bytes are kept, so that what is applied is what was shown even if the file changes.
      const bytes = await chosen.arrayBuffer().catch(() => {
        throw new FieldError(chooser, "has changed or is gone. Choose it again");
      });
      const options = {
        body: new Blob([bytes], { type: "application/toml" }),
        timeoutMs: LONG_TIMEOUT_MS,
      };
      const apply = (/** @type {boolean} */ isDryRun) =>
        call("tenants_apply", { prune: String(prune.read()), dry_run: String(isDryRun) }, options);
      const { differences } = await apply(true);
      if (differences.length === 0) return "The file changes nothing.";
      return () => confirmDifferences(differences, () => apply(false));
    },
  });
}

/** @type {(differences: Difference[], apply: () => Promise<Replies["tenants_apply"]>) => void} */
function confirmDifferences(differences, apply) {
  const isDeletion = (/** @type {Difference} */ { action }) => action === "delete";
  const deletions = differences.filter(isDeletion);
  const shown = [...deletions, ...differences.filter((each) => !isDeletion(each))].slice(
    0,
    MAX_DIFFERENCES_SHOWN,
  );
  ask({
    title: `Make ${counted(differences.length, "change")}?`,
    action: "Apply",
    isDangerous: deletions.length > 0,
    isWide: true,
    content: [
      deletions.length > 0 &&
        notice("bad", `${counted(deletions.length, "deletion")} cannot be undone.`),
      table(shown, [
        ["Change", (each) => `${each.action} ${spaced(each.kind)}`],
        ["Tenant", (each) => name(each.tenant)],
        ["Name", (each) => name(each.name ?? each.key_id)],
        ["Settings", (each) => changes(each.changes, each.action === "create"), "prose"],
      ]),
      shown.length < differences.length &&
        note(`These are the first ${shown.length}, deletions first.`),
    ],
    run: async () => `Made ${counted((await apply()).differences.length, "change")}.`,
  });
}
