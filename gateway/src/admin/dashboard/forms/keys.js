// The life of a key: creating, changing, disabling, rotating and revoking it.

import { call, uniqueName } from "../lib/api.js";
import { administers, caller } from "../lib/caller.js";
import { h } from "../lib/dom.js";
import { code, disclosure, name } from "../ui/parts.js";
import { copy } from "../ui/snippets.js";
import { ask, tell } from "./dialog.js";
import { editsTo } from "./edits.js";
import {
  FieldError,
  choiceField,
  field,
  form,
  input,
  metadataField,
  modelsField,
  textField,
  timeField,
  wholeField,
} from "./fields.js";
import { limitsField } from "./limits.js";

const MAX_OVERLAP_HOURS = 366 * 24;
const PRIORITIES = [
  ["interactive", "Interactive"],
  ["batch", "Batch: waits behind interactive requests"],
];

/** @type {(key: Partial<Key>, canSetOwner: boolean) => Record<string, Field<unknown> | false>} */
function settingsFields(key, canSetOwner) {
  const ownerHint = "Its requests then count as this end user's, whatever they say.";
  return {
    name: textField("Name", key.name, { attributes: { placeholder: "Optional" } }),
    expires_at: timeField("Expires", key.expires_at, "Empty for never."),
    limits: limitsField(key.limits ?? {}),
    models: modelsField(key.models ?? null, "All that its tenant may use"),
    owner: canSetOwner && textField("Owner", key.owner, { hint: ownerHint }),
    priority: choiceField("Priority", PRIORITIES, key.priority ?? "interactive"),
    metadata: metadataField(key.metadata ?? {}),
  };
}

/** @type {(fields: ReturnType<typeof form>) => Child} */
function layout({ show }) {
  const more = h(
    "div",
    { class: "fields" },
    show("models", "owner", "priority", "metadata", "key_sha256"),
  );
  return [show("tenant", "name", "expires_at", "limits"), disclosure("More settings", more)];
}

/** @type {() => Field<string | null>} */
function digestField() {
  const control = input(null);
  const parse = (/** @type {string} */ text) => {
    if (/^[0-9a-f]{64}$/i.test(text)) return text;
    throw new FieldError(control, "must be 64 hex digits: the digest, and not the secret itself");
  };
  return field("SHA-256 of an existing secret", control, parse, {
    hint: "Adopts a key from another gateway. No new secret is made.",
  });
}

/**
 * With no `tenant`, it asks for one. With `isOwn`, the key is the caller's.
 * @type {(tenant: string | null, options?: {isOwn?: boolean}) => void}
 */
export function createKey(tenant, { isOwn = false } = {}) {
  const fields = form({
    tenant:
      tenant === null &&
      textField("Tenant", null, { isRequired: true, attributes: { list: "tenants" } }),
    ...settingsFields({}, !isOwn),
    key_sha256: !isOwn && digestField(),
  });
  const headers = { "idempotency-key": uniqueName() };
  ask({
    title: "New key",
    action: "Create key",
    isWide: true,
    content: [
      tenant !== null &&
        h("p", {}, "Its requests are billed to ", h("strong", {}, name(tenant)), "."),
      layout(fields),
    ],
    async run() {
      /** @type {Record<string, unknown>} */
      const body = { tenant, ...(isOwn && { owner: caller.name }), ...fields.read() };
      let made = await call("keys_create", {}, { body, headers });
      // A try whose answer was lost made this key, and nobody has seen its secret.
      if (made.key === null && !body.key_sha256) made = await call("keys_rotate", { id: made.id });

      const secret = made.key;
      return secret === null ? "The key is adopted." : () => showSecret(secret);
    },
  });
}

/** @type {(secret: string) => void} */
function showSecret(secret) {
  const shown = h("code", { class: "secret" }, secret);
  const onclick = async () => {
    copier.textContent = (await copy(shown)) ? "Copied" : "Selected";
  };
  const copier = h("button", { type: "button", onclick }, "Copy");
  const content = [
    h("p", {}, "It is shown only this once. Tacho keeps nothing but its digest."),
    h("div", { class: "row" }, shown, copier),
    h("p", {}, "A client needs it, and the base URL ", code(caller.base_url), "."),
  ];
  tell("Copy the key now", content, { isLocked: true });
}

/** @type {(key: Key) => void} */
export function editKey(key) {
  const fields = form(settingsFields(key, administers(key.tenant)));
  const edits = editsTo(key, fields.read);
  ask({
    title: "Edit key",
    action: "Save",
    isWide: true,
    content: layout(fields),
    async run() {
      const body = edits(await call("keys_read", { id: key.id }));
      await call("keys_update", { id: key.id }, { body });
      return "The key is saved.";
    },
  });
}

/** @type {(key: Key) => Child} */
const which = (key) => h("strong", {}, name(key.name ?? key.id));

/** @type {(key: Key, disabled: boolean) => void} */
export function setKeyDisabled(key, disabled) {
  const [verb, effect] = disabled
    ? ["Disable", "refused until it is enabled again"]
    : ["Enable", "served again"];
  ask({
    title: `${verb} this key?`,
    action: `${verb} key`,
    content: h("p", {}, "New requests with ", which(key), ` will be ${effect}.`),
    async run() {
      await call("keys_update", { id: key.id }, { body: { disabled } });
      return `The key is ${verb.toLowerCase()}d.`;
    },
  });
}

/** @type {(key: Key) => void} */
export function rotateKey(key) {
  const hint = "With 0 it stops at once.";
  const hours = wholeField("Hours for which the old secret still works", 0, {
    max: MAX_OVERLAP_HOURS,
    isRequired: true,
    hint,
  });
  ask({
    title: "Rotate this key?",
    action: "Rotate key",
    content: [
      h("p", {}, which(key), " gets a new secret, and keeps its id, its limits and its usage."),
      hours.element,
    ],
    async run() {
      const body = { overlap_seconds: (hours.read() ?? 0) * 3600 };
      const { key: secret } = await call("keys_rotate", { id: key.id }, { body });
      return () => showSecret(secret ?? "");
    },
  });
}

/** @type {(key: Key) => void} */
export function revokeKey(key) {
  ask({
    title: "Revoke this key?",
    action: "Revoke key",
    isDangerous: true,
    content: h(
      "p",
      {},
      "New requests with ",
      which(key),
      " will be refused. This cannot be undone.",
    ),
    async run() {
      await call("keys_revoke", { id: key.id });
      return "The key is revoked.";
    },
  });
}
