// An end user's own limits, and erasing their name.

import { ApiError, LONG_TIMEOUT_MS, call } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { href } from "../lib/route.js";
import { name } from "../ui/parts.js";
import { ask } from "./dialog.js";
import { editsTo } from "./edits.js";
import { FieldError, checkField, choiceField, textField } from "./fields.js";
import { plainLimitsField } from "./limits.js";
import { confirmationField } from "./tenants.js";

const SOURCES = [
  ["", "The tenant's, as for each end user"],
  ["own", "Their own, in place of those"],
];

const NO_SETTINGS = { limits: null, disabled: false };

/**
 * With no `person`, it asks for the name of someone who has made no request yet.
 * @type {(tenant: string, person?: EndUser) => void}
 */
export function editEndUser(tenant, person) {
  const opened = person ?? NO_SETTINGS;
  const named = textField("Name", person?.id, {
    isRequired: true,
    hint: "As their requests will give it.",
  });
  const source = choiceField("Limits", SOURCES, opened.limits && "own");
  const limits = plainLimitsField(opened.limits ?? {});
  const disabled = checkField("Disabled: refuse their requests", opened.disabled);
  const showLimits = () => (limits.element.hidden = !source.read());
  source.control.addEventListener("change", showLimits);
  showLimits();
  const edits = editsTo(opened, () => ({
    limits: source.read() && limits.read(),
    disabled: disabled.read(),
  }));
  /** @type {string | null} A second try must not stumble on what the first has saved. */
  let triedName = null;
  ask({
    title: person ? "Edit end user" : "New end user",
    action: "Save",
    isWide: true,
    content: [!person && named.element, source.element, limits.element, disabled.element],
    async run() {
      const id = person?.id ?? named.read();
      const current = await settingsOf(tenant, id);
      if (!person && id !== triedName && (current.disabled || current.limits)) {
        throw new FieldError(
          named.control,
          "is that of someone who has settings. Edit them on their page",
        );
      }
      const body = { ...current, ...edits(current) };
      triedName = id;
      await call("people_set", { name: tenant, id }, { body });
      if (!person) location.assign(href("end-users", { tenant, id }));
      return "The end user is saved.";
    },
  });
}

/** @type {(tenant: string, id: string | null) => Promise<Pick<EndUser, "limits" | "disabled">>} */
async function settingsOf(tenant, id) {
  try {
    const { limits, disabled } = await call("people_read", { name: tenant, id });
    return { limits, disabled };
  } catch (error) {
    if (error instanceof ApiError && error.status === 404) return NO_SETTINGS;
    throw error;
  }
}

/** @type {(tenant: string, id: string) => void} */
export function eraseEndUser(tenant, id) {
  const confirmation = confirmationField(id);
  const effect =
    " is taken out of this tenant's receipts, totals and audit entries, and the keys that they own are revoked. Totals stay as they are. This cannot be undone.";
  ask({
    title: "Erase this end user?",
    action: "Erase end user",
    isDangerous: true,
    content: [h("p", {}, "The name ", h("strong", {}, name(id)), effect), confirmation.element],
    async run() {
      confirmation.read();
      await call("people_erase", { name: tenant, id }, { timeoutMs: LONG_TIMEOUT_MS });
      location.replace(href("end-users", { tenant }));
      return "The end user is erased.";
    },
  });
}
