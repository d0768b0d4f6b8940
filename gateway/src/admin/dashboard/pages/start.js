// Leads from a new gateway to its first metered request.

import { createKey } from "../forms/keys.js";
import { reload } from "../forms/operating.js";
import { createTenant } from "../forms/tenants.js";
import { h } from "../lib/dom.js";
import { counted } from "../lib/format.js";
import { read } from "../lib/resources.js";
import { href } from "../lib/route.js";
import { keyLink } from "../ui/links.js";
import {
  button,
  card,
  code,
  heading,
  joined,
  linkButton,
  loaded,
  name,
  note,
} from "../ui/parts.js";
import { receiptTiles } from "../ui/receipts.js";
import { snippet } from "../ui/snippets.js";

const MODELS_NAMED = 3;

/** @type {Page} */
export function start() {
  const models = read("upstreams_models");
  const tenants = read("tenants_list", { limit: 2 });
  const keys = read("keys_list", { state: "active", order: "newest", limit: 1 });
  const receipts = read("requests_list", { outcome: "ok", limit: 1 });
  const [key, receipt] = [keys.data?.data[0], receipts.data?.data[0]];
  const isServing = Boolean(models.data?.data.some((model) => model.in_service));
  const playground =
    key &&
    linkButton(
      "Try it in the playground",
      href("playground", { tenant: key.tenant, key: key.id }),
      "primary",
    );
  return [
    heading(
      "Get started",
      "Four steps to a first metered request. Each is ticked off as it happens.",
    ),
    step(
      "1. Serve a model",
      isServing,
      loaded(models, "The models", ({ data }) => serving(data)),
    ),
    step(
      "2. Get a key",
      Boolean(key),
      loaded(keys, "The keys", () =>
        loaded(tenants, "The tenants", ({ data }) => keyStep(key, data)),
      ),
    ),
    step(
      "3. Send a request",
      Boolean(receipt),
      h("p", {}, "Send one from here, which needs no secret, or from a client of your own."),
      buttons(playground),
      snippet(models.data?.data ?? []),
    ),
    step(
      "4. Read its receipt",
      Boolean(receipt),
      loaded(receipts, "The receipt", () => receiptStep(receipt)),
    ),
  ];
}

/** @type {(title: string, isDone: boolean, ...content: Child[]) => Child} */
function step(title, isDone, ...content) {
  return card(
    title,
    h("span", { class: isDone ? "badge good" : "badge" }, isDone ? "done" : "to do"),
    h("div", { class: "stack" }, content),
  );
}

/** @type {(...content: Child[]) => Child} */
const buttons = (...content) => h("div", { class: "actions start" }, content);

/** @type {(models: Model[]) => Child} */
function serving(models) {
  const served = models.filter((model) => model.in_service);
  if (served.length > 0) {
    const names = joined(
      served.slice(0, MODELS_NAMED).map((model) => name(model.name)),
      ", ",
    );
    return h(
      "p",
      {},
      `${counted(served.length, "model is", "models are")} in service: `,
      names,
      served.length > MODELS_NAMED ? " and others." : ".",
    );
  }
  return [
    h(
      "p",
      {},
      "No engine is in service. Start yours, or name it in the configuration and reload. ",
      code("tacho serve --upstream URL"),
      " needs no file.",
    ),
    buttons(
      linkButton("See why", href("engines")),
      button("Reload the configuration", () => reload()),
    ),
  ];
}

/** @type {(key: Key | undefined, tenants: Tenant[]) => Child} */
function keyStep(key, tenants) {
  if (tenants.length === 0) {
    const create = () => createTenant((made) => createKey(made.name));
    return [
      h("p", {}, "A key belongs to a tenant, which is whoever is billed."),
      buttons(button("New tenant", create, "primary")),
    ];
  }
  const words = key
    ? [
        "The tenant ",
        name(key.tenant),
        " has the key ",
        keyLink(key.tenant, key.id, key.name),
        ". If you no longer have its secret, make another.",
      ]
    : "No key is active.";
  return [
    h("p", {}, words),
    buttons(
      button(
        "New key",
        () => createKey(tenants.length === 1 ? tenants[0].name : null),
        key ? "" : "primary",
      ),
    ),
  ];
}

/** @type {(receipt: Receipt | undefined) => Child} */
function receiptStep(receipt) {
  if (!receipt) {
    return [
      note("It appears here once a request has succeeded."),
      buttons(
        linkButton("What was refused", href("refusals")),
        linkButton("What failed", href("requests")),
      ),
    ];
  }
  return [
    receiptTiles(receipt),
    buttons(
      linkButton("Open the receipt", href("requests", { id: receipt.id }), "primary"),
      linkButton("Go to the overview", href("overview")),
    ),
  ];
}
