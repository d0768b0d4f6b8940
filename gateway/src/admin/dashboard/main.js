// Draws the page that the URL names, whenever the URL or an answer of the gateway changes.

import { closeDialogs } from "./forms/dialog.js";
import { ApiError, call, signInOptions } from "./lib/api.js";
import { caller, isAdmin, isAnotherCaller, setCaller, token } from "./lib/caller.js";
import { h, patch } from "./lib/dom.js";
import { showTimesIn, when } from "./lib/format.js";
import { zoneOf } from "./lib/period.js";
import { forgetPlace, forgetPlaces, notePlace, restorePlace } from "./lib/places.js";
import { forgetAll, hasFailures, isWaiting, read, track } from "./lib/resources.js";
import { current, href, redraw } from "./lib/route.js";
import { PAGES } from "./pages/index.js";
import { adoptToken, signInForm } from "./pages/sign-in.js";
import { closeMenu, sidebar } from "./ui/sidebar.js";
import { empty, heading, loaded, notice } from "./ui/parts.js";
import { forgetSuggestions, startSuggesting } from "./ui/suggestions.js";
import { toast } from "./ui/toast.js";

const element = (/** @type {string} */ id) =>
  /** @type {HTMLElement} */ (document.getElementById(id));
const [side, main] = ["sidebar", "page"].map(element);

/** @type {SignInOptions | null} */
let options = null;
/** @type {string | null} Why the caller was last signed out, if it was not their wish. */
let signInProblem = null;
let hasFollowedLink = false;

/** @type {() => void} */
function draw() {
  if (token.get() === null && !options?.has_session) return drawSignIn();
  const me = read("session_read");
  if (me.error?.status === 401) {
    return signOut(
      token.get() === null ? me.error.message : "The gateway did not accept that token.",
    );
  }
  if (me.data === null) {
    patch(
      main,
      me.error && [heading("Waiting for the gateway", null), notice("bad", me.error.message)],
    );
    return;
  }
  // Tabs share a session's cookie, so one that was hidden may find someone else signed in.
  if (isAnotherCaller(me.data)) {
    forgetCaller();
    return draw();
  }
  setCaller(me.data);
  const offered = PAGES.filter((page) => page.isOffered());
  const { name, query } = current();
  showTimesIn(zoneOf(query));
  const page = name ? PAGES.find((known) => known.name === name) : homePage(offered);
  const content =
    page && offered.includes(page) ? page.draw(query) : withoutPage(name, page, offered);
  const isOffline = me.error?.status === null;
  const outage =
    isOffline &&
    `The gateway cannot be reached. This is as of ${when(me.loadedAt ?? "")}. Trying again…`;
  const banner = h("div", { class: "notice bad outage", role: "alert", hidden: !outage }, outage);
  patch(main, [
    banner,
    h("div", { class: "stack", "data-key": `${page?.name} ${query.has("id")}` }, content),
  ]);
  main.ariaBusy = String(isWaiting());
  side.hidden = false;
  patch(
    side,
    sidebar(offered, page, isOffline ? "offline" : hasFailures() ? "partly" : "live", leave),
  );
  document.title = `${page?.title ?? "Dashboard"} · Tacho`;
  if (hasFollowedLink) {
    for (const form of main.querySelectorAll("form")) form.reset();
    restorePlace(main);
  }
  hasFollowedLink = false;
}

/**
 * An admin of a gateway that has never served a request is led to the first one.
 * @type {(offered: PageEntry[]) => PageEntry | undefined}
 */
function homePage(offered) {
  if (!isAdmin())
    return (
      offered.find((page) => page.name === "overview") ??
      offered.find((page) => page.name === "account")
    );
  const receipts = read("requests_list", { limit: 1 });
  if (!receipts.data && !receipts.error) return undefined;
  const name = receipts.data?.data.length === 0 ? "start" : "overview";
  history.replaceState(null, "", href(name));
  return offered.find((page) => page.name === name);
}

/** @type {(name: string, page: PageEntry | undefined, offered: PageEntry[]) => Child} */
function withoutPage(name, page, offered) {
  if (offered.length === 0) {
    return [
      heading(caller.name, null),
      empty("You have no role here", "None of your groups has one any more."),
    ];
  }
  if (!name) return loaded({ data: null, error: null, loadedAt: null }, "The page", () => null);
  const advice = page ? "None of your roles allows this page." : "There is no page of that name.";
  return [heading(page?.title ?? "Not found", null), empty("This cannot be shown", advice)];
}

/** @type {() => void} */
function drawSignIn() {
  side.hidden = true;
  main.ariaBusy = null;
  document.title = "Sign in · Tacho";
  patch(main, options && signInForm(signInProblem, options.single_sign_on));
}

/** @type {() => Promise<void>} */
async function leave() {
  try {
    if (token.get() === null) await call("session_end");
  } catch (error) {
    // A session that could not be ended must not look as if it had.
    if (!(error instanceof ApiError)) throw error;
    if (error.status !== 401) return toast(`You are still signed in. ${error.message}`, "bad");
  }
  history.replaceState(null, "", location.pathname);
  signOut(null);
}

/** @type {(problem: string | null) => void} */
function signOut(problem) {
  token.forget();
  if (options) options.has_session = false;
  signInProblem = problem;
  forgetCaller();
  drawSignIn();
}

/**
 * Whoever signs in next must see nothing of the last person's.
 * @type {() => void}
 */
function forgetCaller() {
  setCaller(null);
  forgetAll();
  forgetPlaces();
  forgetSuggestions();
  closeDialogs();
  for (const page of PAGES) page.forget?.();
}

let isDrawPlanned = false;
addEventListener("redraw", () => {
  // Answers often come together, and one drawing serves them all.
  if (isDrawPlanned) return;
  isDrawPlanned = true;
  setTimeout(() => {
    isDrawPlanned = false;
    track(draw);
  });
});
addEventListener("hashchange", ({ oldURL }) => {
  if (adoptToken()) forgetCaller();
  notePlace(new URL(oldURL).hash);
  hasFollowedLink = true;
  closeMenu();
  track(draw);
});
// Only Back, and a page's own way back, return to an old place. Any other link leads to the top.
document.addEventListener("click", ({ target }) => {
  const link = target instanceof Element ? target.closest("a:not(.back)") : null;
  if (link) forgetPlace(link.getAttribute("href") ?? "");
});
document.addEventListener("visibilitychange", redraw);
history.scrollRestoration = "manual";
startSuggesting();
adoptToken();
redraw();
options = await signInOptions();
redraw();
