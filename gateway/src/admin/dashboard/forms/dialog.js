// Modal dialogs. They stand outside the page, so a poll never touches one.

import { ApiError } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { capitalised } from "../lib/format.js";
import { refreshAll } from "../lib/resources.js";
import { toast } from "../ui/toast.js";
import { FieldError } from "./fields.js";

/** @import { Control } from "./fields.js" */

/**
 * @typedef {object} Question
 * @property {string} title
 * @property {Child} content
 * @property {string} action The label of the button that does it.
 * @property {boolean} [isDangerous]
 * @property {boolean} [isWide]
 * @property {() => Promise<string | (() => void) | void>} run It gives a message, or what follows once the dialog has closed.
 */

const OUTCOME_UNKNOWN =
  "No answer came, so this may or may not have been done. It is safe to try again.";

/**
 * A change that has been sent cannot be called back, so the dialog cannot be left until its outcome is known.
 * @type {(question: Question) => void}
 */
export function ask({ title, content, action, isDangerous, isWide, run }) {
  const problem = h("p", { class: "notice bad", role: "alert", hidden: true });
  const progress = h("span", { class: "note", role: "status" });
  const cancel = h("button", { type: "button", onclick: () => dialog.close() }, "Cancel");
  const confirm = h("button", { class: isDangerous ? "danger" : "primary" }, action);
  let hasLostAnswer = false;
  const setBusy = (/** @type {boolean} */ isBusy) => {
    setLocked(dialog, isBusy);
    cancel.disabled = isBusy;
    // A button that is disabled outright would drop the keyboard's focus.
    confirm.ariaDisabled = String(isBusy);
    progress.textContent = isBusy ? "Working. This cannot be cancelled now." : "";
  };
  const onsubmit = async (/** @type {Event} */ event) => {
    event.preventDefault();
    if (isLocked(dialog)) return;
    problem.hidden = true;
    clearProblems(dialog);
    setBusy(true);
    try {
      const outcome = await run();
      setBusy(false);
      dialog.close();
      if (typeof outcome === "string") toast(outcome);
      else outcome?.();
    } catch (error) {
      setBusy(false);
      problem.textContent = showProblem(dialog, error, hasLostAnswer);
      problem.hidden = false;
      if (error instanceof FieldError) return;
      hasLostAnswer ||= error instanceof ApiError && error.status === null;
    }
    refreshAll();
  };
  const footer = h("footer", {}, problem, progress, cancel, confirm);
  const body = h("div", { class: "fields" }, content);
  const dialog = open(title, h("form", { onsubmit, novalidate: true }, body, footer));
  dialog.classList.toggle("wide", Boolean(isWide));
}

/**
 * With `isLocked`, only its button closes it, since it holds something that cannot be shown again.
 * @type {(title: string, content: Child, options?: {isLocked?: boolean}) => void}
 */
export function tell(title, content, { isLocked = false } = {}) {
  const onclick = () => {
    setLocked(dialog, false);
    dialog.close();
  };
  const footer = h(
    "footer",
    {},
    h("button", { type: "button", class: "primary", onclick }, "Done"),
  );
  const dialog = open(title, h("div", {}, h("div", { class: "fields" }, content), footer));
  setLocked(dialog, isLocked);
}

/**
 * For when the caller has been signed out. One that is locked stays, so that its outcome or its secret is seen.
 * @type {() => void}
 */
export function closeDialogs() {
  for (const dialog of document.querySelectorAll("dialog")) if (!isLocked(dialog)) dialog.close();
}

/** @type {(dialog: HTMLDialogElement) => boolean} */
const isLocked = (dialog) => dialog.getAttribute("closedby") === "none";

/** @type {(dialog: HTMLDialogElement, isLocked: boolean) => void} */
const setLocked = (dialog, isLocked) =>
  dialog.setAttribute("closedby", isLocked ? "none" : "closerequest");

addEventListener("beforeunload", (event) => {
  if ([...document.querySelectorAll("dialog")].some(isLocked)) event.preventDefault();
});

/** @type {(title: string, content: Child) => HTMLDialogElement} */
function open(title, content) {
  // A browser that does not know `closedby` closes it at Escape all the same, so it is shown again.
  // Otherwise it is removed, not hidden, since it may hold a secret.
  const onclose = () => (isLocked(dialog) ? dialog.showModal() : dialog.remove());
  const dialog = h("dialog", { "aria-label": title, onclose }, h("h2", {}, title), content);
  document.body.append(dialog);
  dialog.showModal();
  return dialog;
}

/** @type {(dialog: HTMLDialogElement) => void} */
function clearProblems(dialog) {
  for (const control of dialog.querySelectorAll("[aria-invalid]")) control.ariaInvalid = null;
  for (const text of dialog.querySelectorAll(".problem")) text.textContent = "";
}

/**
 * Marks the field that is at fault, if one is, and gives the sentence to show.
 * @type {(dialog: HTMLDialogElement, error: unknown, hasLostAnswer: boolean) => string}
 */
function showProblem(dialog, error, hasLostAnswer) {
  if (error instanceof FieldError) return blame(error.control, error.message);
  if (!(error instanceof ApiError)) {
    reportError(error);
    return `The dashboard failed: ${error}`;
  }
  if (error.status === null) return OUTCOME_UNKNOWN;
  if (error.status === 401) return "You are no longer signed in, and nothing was changed.";
  const isConflict = error.status === 404 || error.status === 409;
  const earlier = hasLostAnswer && isConflict ? " Your earlier try may have done it already." : "";
  const param = error.param?.split(/[.[]/)[0] ?? "";
  const group = dialog.querySelector(`[data-param="${CSS.escape(param)}"]`);
  if (!group) return error.message + earlier;
  /** @type {NodeListOf<Control>} */
  const controls = group.querySelectorAll("[data-label]");
  const label = controls.length === 1 ? controls[0].dataset.label : capitalised(param);
  const sentence = inWords(error.message, label ?? param) + earlier;
  return controls.length === 1 ? blame(controls[0], sentence) : sentence;
}

/**
 * The API names a field as a program knows it, and says where in the JSON it was.
 * @type {(message: string, label: string) => string}
 */
function inWords(message, label) {
  return message
    .replace(/^The request body is not valid: \S+: /, `${label} cannot be used: `)
    .replace(/^'[^']+'/, label)
    .replace(/ at line \d+ column \d+/, "");
}

/** @type {(control: Control, sentence: string) => string} */
function blame(control, sentence) {
  control.ariaInvalid = "true";
  control.parentElement?.querySelector(".problem")?.replaceChildren(sentence);
  for (const folded of control.closest("dialog")?.querySelectorAll("details") ?? []) {
    folded.open ||= folded.contains(control);
  }
  control.focus();
  return sentence;
}
