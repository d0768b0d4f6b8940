// What a field offers as the user types. There may be thousands of tenants, so the gateway searches them.

import { call } from "../lib/api.js";
import { isOperator } from "../lib/caller.js";
import { h } from "../lib/dom.js";

const MAX_SUGGESTED = 20;
const TYPING_PAUSE_MS = 200;

/** @type {Record<string, (typed: string) => Promise<{name: string}[]>>} By the id of a `datalist`. */
const SOURCES = {
  tenants: async (search) => (await call("tenants_list", { search, limit: MAX_SUGGESTED })).data,
  models: async () => (await call("upstreams_models")).data,
  engines: async () => (isOperator() ? (await call("upstreams_list", { limit: 1000 })).data : []),
};

let timer = 0;

/**
 * Serves every field whose `list` names a source, on pages and in dialogs.
 * @type {() => void}
 */
export function startSuggesting() {
  document.body.append(...Object.keys(SOURCES).map((id) => h("datalist", { id })));
  const suggest = (/** @type {Event} */ { target }) => {
    if (!(target instanceof HTMLInputElement && target.list)) return;
    const { list } = target;
    clearTimeout(timer);
    timer = setTimeout(async () => {
      // A name can be typed without help, so a failure here needs no message.
      const found = await SOURCES[list.id](target.value).catch(() => []);
      list.replaceChildren(...found.map(({ name }) => h("option", { value: name })));
    }, TYPING_PAUSE_MS);
  };
  document.addEventListener("focusin", suggest);
  document.addEventListener("input", suggest);
}

/** @type {() => void} */
export function forgetSuggestions() {
  for (const list of document.querySelectorAll("datalist")) list.replaceChildren();
}
