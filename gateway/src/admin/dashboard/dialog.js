// Modal dialogs. They stand outside the page, so a poll never touches one.

import { h, submitted } from "./dom.js";
import { button } from "./parts.js";
import { refresh } from "./route.js";

/**
 * @typedef {object} Question
 * @property {string} title
 * @property {Child} content
 * @property {string} action The label of the button that does it.
 * @property {boolean} [isDangerous]
 * @property {(fields: Record<string, string>) => Promise<unknown>} run
 */

/** @type {(question: Question) => void} */
export function ask({ title, content, action, isDangerous, run }) {
  const problem = h("p", { class: "notice bad", role: "alert", hidden: true });
  const confirm = h("button", { class: isDangerous ? "danger" : "primary" }, action);
  const onsubmit = async (/** @type {Event} */ event) => {
    confirm.disabled = true;
    try {
      await run(submitted(event));
      dialog.close();
    } catch (error) {
      problem.textContent = error instanceof Error ? error.message : String(error);
      problem.hidden = confirm.disabled = false;
    }
    refresh();
  };
  const buttons = h(
    "footer",
    {},
    button("Cancel", () => dialog.close()),
    confirm,
  );
  const dialog = open(title, h("form", { onsubmit }, content, problem, buttons));
}

/** @type {(title: string, content: Child) => void} */
export function tell(title, content) {
  const done = h(
    "footer",
    {},
    button("Done", () => dialog.close(), "primary"),
  );
  const dialog = open(title, h("div", {}, content, done));
}

/** @type {(title: string, content: Child) => HTMLDialogElement} */
function open(title, content) {
  // It is removed, not hidden, since it may hold a secret.
  const onclose = () => dialog.remove();
  const dialog = h("dialog", { "aria-label": title, onclose }, h("h2", {}, title), content);
  document.body.append(dialog);
  dialog.showModal();
  return dialog;
}
