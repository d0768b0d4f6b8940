// An end user's own limits, and erasing their name.

import { ApiError, LONG_TIMEOUT_MS, call } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { href } from "../lib/route.js";
import { name } from "../ui/parts.js";
import { ask } from "./dialog.js";
import { FieldError, checkField, choiceField, textField } from "./fields.js";
import { plainLimitsField } from "./limits.js";
import { confirmationField } from "./tenants.js";

const SOURCES = [
  ["", "The tenant's, as for each end user"],
  ["own", "Their own, in place of those"],
];

/**
 * With no `person`, it asks for the name of someone who has made no request yet.
 * @type {(tenant: string, person?: EndUser) => void}
 */
export function editEndUser(tenant, person) {
  const named = textField("Name", person?.id, {
    isRequired: true,
    hint: "As their requests will give it.",
  });
  const source = choiceField("Limits", SOURCES, person?.limits && "own");
  const limits = plainLimitsField(person?.limits ?? {});
  const disabled = checkField("Disabled: refuse their requests", person?.disabled ?? false);
  const showLimits = () => (limits.element.hidden = !source.read());
  source.control.addEventListener("change", showLimits);
  showLimits();
  /** @type {string | null} A second try must not stumble on what the first has saved. */
  let checkedName = null;
  ask({
    title: person ? "Edit end user" : "New end user",
    action: "Save",
    isWide: true,
    content: [!person && named.element, source.element, limits.element, disabled.element],
    async run() {
      const id = person?.id ?? named.read();
      const body = { limits: source.read() && limits.read(), disabled: disabled.read() };
      // Saving replaces all of someone's settings, so it must not pass for adding them.
      if (!person && id !== checkedName && (await hasSettings(tenant, id))) {
        throw new FieldError(
          named.control,
          "is that of someone who has settings. Edit them on their page",
        );
      }
      checkedName = id;
      await call("people_set", { name: tenant, id }, { body });
      if (!person) location.assign(href("end-users", { tenant, id }));
      return "The end user is saved.";
    },
  });
}

/** @type {(tenant: string, id: string | null) => Promise<boolean>} */
async function hasSettings(tenant, id) {
  try {
    const known = await call("people_read", { name: tenant, id });
    return known.disabled || known.limits !== null;
  } catch (error) {
    if (error instanceof ApiError && error.status === 404) return false;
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
