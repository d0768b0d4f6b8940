// Shows the page that the URL names, and keeps it fresh while the tab is visible.

import { account } from "./account.js";
import { ApiError, call, identify, signInOptions, token } from "./api.js";
import { h, patch } from "./dom.js";
import { engines } from "./engines.js";
import { when } from "./format.js";
import { overview } from "./overview.js";
import { empty } from "./parts.js";
import { requests } from "./requests.js";
import { current, href } from "./route.js";
import { adoptToken, signIn } from "./sign-in.js";
import { tenants } from "./tenants.js";

const PAGES = new Map(Object.entries({ overview, engines, tenants, requests, account }));
const LEAST_PAUSE_MS = 3000;
const MOST_PAUSE_MS = 30_000;
// A page that is slow to make is asked for less often, since the gateway has other work.
const PAUSE_PER_LOAD = 10;

const element = (/** @type {string} */ id) =>
  /** @type {HTMLElement} */ (document.getElementById(id));
const [bar, link, trouble, main] = ["bar", "link", "trouble", "page"].map(element);

let latestLoad = 0;
let timer = 0;
/** @type {{hash: string, at: string} | null} */
let shown = null;
let hasFollowedLink = false;
let hasSession = false;
/** @type {SignInOptions | null} */
let options = null;

/** @type {() => Promise<void>} */
async function load() {
  clearTimeout(timer);
  const thisLoad = ++latestLoad;
  if (token.get() === null && !hasSession) {
    options = await signInOptions();
    if (thisLoad !== latestLoad) return;
    hasSession = options.has_session;
    if (!hasSession) return showSignIn(null);
  }
  const { name: asked, query } = current();
  let name = PAGES.has(asked) ? asked : "overview";
  const began = performance.now();
  let pause = LEAST_PAUSE_MS;
  try {
    const offered = showTabs(await identify());
    if (!offered.includes(name)) name = offered[0];
    const content = await PAGES.get(name)?.(query);
    if (thisLoad !== latestLoad) return;
    showPage(name, content);
    pause = Math.max(pause, (performance.now() - began) * PAUSE_PER_LOAD);
  } catch (error) {
    if (thisLoad !== latestLoad) return;
    if (!(error instanceof ApiError)) reportError(error);
    else if (error.status === 401) return showRefusal(error);
    showFailure(name, error);
  }
  timer = setTimeout(() => document.hidden || load(), Math.min(pause, MOST_PAUSE_MS));
}

/**
 * Shows the tabs of the pages that the caller's roles allow, and returns those pages.
 * @type {(caller: Caller) => string[]}
 */
function showTabs({ name, role, tenants }) {
  const roles = Object.values(tenants);
  const offered = [
    role && ["overview", "engines"],
    name && "account",
    (role || roles.includes("tenant_admin")) && "tenants",
    (role || roles.length > 0) && "requests",
  ].flatMap((pages) => pages || []);
  for (const tab of bar.querySelectorAll("nav a")) {
    tab.toggleAttribute("hidden", !offered.some((page) => tab.getAttribute("href") === href(page)));
  }
  return offered;
}

/** @type {(error: ApiError) => Promise<void>} */
async function showRefusal(error) {
  const problem = token.get() === null ? error.message : "The gateway did not accept that token.";
  options ??= await signInOptions();
  showSignIn(problem);
}

/** @type {(problem: string | null) => void} */
function showSignIn(problem) {
  token.forget();
  hasSession = false;
  shown = null;
  bar.hidden = trouble.hidden = true;
  document.title = "Sign in · Tacho";
  for (const dialog of document.querySelectorAll("dialog")) dialog.close();
  main.className = "";
  patch(main, signIn(problem, options?.single_sign_on ?? false));
}

/** @type {(name: string, content: Child) => void} */
function showPage(name, content) {
  showBar(name, "Live", "good");
  trouble.hidden = true;
  main.className = "";
  patch(main, h("div", { class: "stack", "data-key": name }, content));
  if (hasFollowedLink) {
    for (const form of main.querySelectorAll("form")) form.reset();
    scrollTo(0, 0);
  }
  hasFollowedLink = false;
  shown = { hash: location.hash, at: new Date().toISOString() };
}

/** @type {(name: string, error: unknown) => void} */
function showFailure(name, error) {
  const message = error instanceof Error ? error.message : String(error);
  const isOffline = error instanceof ApiError && error.status === null;
  showBar(name, isOffline ? "Offline" : "Error", "bad");
  if (shown?.hash === location.hash) {
    patch(trouble, `${message} This is how things stood at ${when(shown.at)}. Trying again…`);
    trouble.hidden = false;
    main.className = "stale";
    return;
  }
  shown = null;
  trouble.hidden = true;
  main.className = "";
  const way = isOffline ? null : h("a", { class: "button", href: href(name) }, `Back to ${name}`);
  const title = isOffline ? "Waiting for the gateway" : "This cannot be shown";
  patch(main, h("div", { role: "alert", "data-key": "failure" }, empty(title, message, way)));
}

/** @type {(name: string, state: string, tone: string) => void} */
function showBar(name, state, tone) {
  bar.hidden = false;
  link.className = `badge ${tone}`;
  patch(link, state);
  for (const tab of bar.querySelectorAll("nav a")) {
    const isCurrent = tab.getAttribute("href") === href(name);
    tab.ariaCurrent = isCurrent ? "page" : null;
    if (isCurrent) document.title = `${tab.textContent} · Tacho`;
  }
}

element("sign-out").addEventListener("click", async () => {
  try {
    if (token.get() === null) await call("POST", "sign-out");
  } catch (error) {
    // A session that could not be ended must not look as if it had.
    if (!(error instanceof ApiError && error.status === 401))
      return showFailure(current().name, error);
  }
  token.forget();
  hasSession = false;
  load();
});
addEventListener("hashchange", () => {
  adoptToken();
  hasFollowedLink = true;
  load();
});
addEventListener("refresh", load);
document.addEventListener("visibilitychange", () => {
  if (!document.hidden && (token.get() !== null || hasSession)) load();
});
adoptToken();
load();
