// Asks for the admin token, or leads to the identity provider.

import { token } from "../lib/caller.js";
import { h, submitted } from "../lib/dom.js";
import { redraw } from "../lib/route.js";
import { labelled } from "../ui/filters.js";
import { code } from "../ui/parts.js";

/**
 * Takes a token from the URL, and out of the address bar. It tells whether there was one.
 * @type {() => boolean}
 */
export function adoptToken() {
  const given = /^#token=(.*)/.exec(location.hash)?.[1];
  if (given === undefined) return false;
  history.replaceState(null, "", location.pathname);
  // In a query a plus is a space, but a token in base64 means it.
  token.set(new URLSearchParams(`token=${given.replaceAll("+", "%2B")}`).get("token") ?? "");
  return true;
}

/** @type {(problem: string | null, hasSingleSignOn: boolean) => Child} */
export function signInForm(problem, hasSingleSignOn) {
  const onsubmit = (/** @type {Event} */ event) => {
    token.set(submitted(event).token);
    redraw();
  };
  const secret = { name: "token", type: "password", autocomplete: "off", required: true };
  return h(
    "form",
    { class: "card sign-in", "data-key": "sign-in", onsubmit },
    h("img", { src: "dashboard/icon.svg", alt: "" }),
    h("h1", {}, "Sign in to Tacho"),
    hasSingleSignOn &&
      h("a", { class: "button primary", href: "auth/sign-in" }, "Use single sign-on"),
    labelled("Admin token", h("input", { ...secret, autofocus: !hasSingleSignOn })),
    problem && h("p", { class: "notice bad", role: "alert", "data-key": "problem" }, problem),
    h("button", { class: hasSingleSignOn ? "" : "primary" }, "Sign in"),
    h(
      "p",
      { class: "note" },
      ["It is ", code("TACHO_ADMIN_TOKEN"), " if that is set, or else the file "],
      [code("admin-token"), " in the data folder that Tacho prints when it starts. "],
      ["The one in ", code("admin-read-token"), " may look, but change nothing."],
    ),
  );
}
