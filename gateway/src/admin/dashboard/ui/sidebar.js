// The navigation, the state of the connection, and the way out. On a narrow screen it is a menu.

import { caller } from "../lib/caller.js";
import { h } from "../lib/dom.js";
import { shownZone } from "../lib/format.js";
import { polling } from "../lib/resources.js";
import { href, redraw } from "../lib/route.js";
import { button, name } from "./parts.js";

const STATES = {
  live: ["Live", "good"],
  paused: ["Paused", "idle"],
  partly: ["Partly shown", "warn"],
  offline: ["Offline", "bad"],
};

let isMenuOpen = false;

/** @type {() => void} */
export function closeMenu() {
  isMenuOpen = false;
}

/** @type {(pages: PageEntry[], shown: PageEntry | undefined, state: keyof typeof STATES, signOut: () => void) => Child} */
export function sidebar(pages, shown, state, signOut) {
  const toggleMenu = () => {
    isMenuOpen = !isMenuOpen;
    redraw();
  };
  const togglePause = () => {
    polling.isPaused = !polling.isPaused;
    redraw();
  };
  const link = (/** @type {PageEntry} */ page) => {
    const attributes = { href: href(page.name), "aria-current": page === shown && "page" };
    // A link to the page that is shown changes no URL, and must close the menu all the same.
    return h(
      "li",
      { "data-key": page.name },
      h("a", { ...attributes, onclick: isMenuOpen && toggleMenu }, page.title),
    );
  };
  const groups = [...Map.groupBy(pages, (page) => page.group)].map(([group, members]) =>
    h(
      "div",
      { "data-key": group },
      h("p", {}, group),
      h("ul", { "aria-label": group }, members.map(link)),
    ),
  );
  const [words, tone] = STATES[polling.isPaused ? "paused" : state];
  const who = caller.name
    ? name(caller.name)
    : caller.role === "admin"
      ? "Admin token"
      : "Read-only token";
  return [
    button("Skip to the page", () => document.querySelector("main")?.focus(), "skip"),
    h(
      "div",
      { class: "masthead" },
      h("span", { class: "brand" }, h("img", { src: "dashboard/icon.svg", alt: "" }), "Tacho"),
      h("span", { id: "connection", class: `badge ${tone}` }, words),
      h(
        "button",
        { class: "menu", "aria-expanded": String(isMenuOpen), onclick: toggleMenu },
        "Menu",
      ),
    ),
    h("nav", { "aria-label": "Pages", class: isMenuOpen && "open" }, groups),
    h(
      "div",
      { class: isMenuOpen ? "session open" : "session" },
      h("p", { class: "note" }, who, ` · ${shownZone()}`),
      h(
        "button",
        { class: "small", onclick: togglePause },
        polling.isPaused ? "Resume updates" : "Pause updates",
      ),
      button("Sign out", signOut, "small"),
    ),
  ];
}
