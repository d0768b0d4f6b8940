// A short message that says how an action ended.

import { h } from "../lib/dom.js";

const SHOWN_MS = 6000;

const region = /** @type {HTMLElement} */ (document.getElementById("toasts"));

/**
 * Only good news goes away by itself. A new message replaces the last.
 * @type {(text: string, tone?: "good" | "warn" | "bad") => void}
 */
export function toast(text, tone = "good") {
  const onclick = () => message.remove();
  const dismiss = tone !== "good" && h("button", { class: "small", onclick }, "Dismiss");
  const message = h("p", { class: `notice ${tone}` }, h("span", {}, text), dismiss);
  region.replaceChildren(message);
  if (tone === "good") setTimeout(onclick, SHOWN_MS);
}
