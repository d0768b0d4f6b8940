// Text to paste into a client, with this gateway's address and a model filled in.

import { caller } from "../lib/caller.js";
import { h } from "../lib/dom.js";
import { redraw } from "../lib/route.js";
import { dropdown, labelled, valueOf } from "./filters.js";
import { button, code, note } from "./parts.js";
import { toast } from "./toast.js";

/** @typedef {{url: string, origin: string, model: string}} Target `origin` is the URL without `/v1`. */

/** @type {(text: string) => string} */
const shell = (text) => (/^[\w./:@-]+$/.test(text) ? text : `'${text.replaceAll("'", "'\\''")}'`);
// JSON's strings are also those of Python, JavaScript and TOML.
const quoted = JSON.stringify;
const MESSAGES = '[{"role": "user", "content": "Hello"}]';

/** @type {Record<string, (target: Target) => string[]>} */
const CLIENTS = {
  curl: ({ url, model }) => [
    `curl ${shell(`${url}/chat/completions`)} \\`,
    '  -H "Authorization: Bearer $TACHO_KEY" \\',
    `  -d ${shell(`{"model": ${quoted(model)}, "max_tokens": 64, "messages": ${MESSAGES}}`)}`,
  ],
  "OpenAI SDK for Python": ({ url, model }) => [
    "import os",
    "from openai import OpenAI",
    "",
    `client = OpenAI(base_url=${quoted(url)}, api_key=os.environ["TACHO_KEY"])`,
    `messages = ${MESSAGES}`,
    `reply = client.chat.completions.create(model=${quoted(model)}, messages=messages)`,
    "print(reply.choices[0].message.content)",
  ],
  "OpenAI SDK for JavaScript": ({ url, model }) => [
    'import OpenAI from "openai";',
    "",
    `const client = new OpenAI({ baseURL: ${quoted(url)}, apiKey: process.env.TACHO_KEY });`,
    `const messages = ${MESSAGES};`,
    `const reply = await client.chat.completions.create({ model: ${quoted(model)}, messages });`,
    "console.log(reply.choices[0].message.content);",
  ],
  "Anthropic SDK for Python": ({ origin, model }) => [
    "import os",
    "from anthropic import Anthropic",
    "",
    `client = Anthropic(base_url=${quoted(origin)}, api_key=os.environ["TACHO_KEY"])`,
    `messages = ${MESSAGES}`,
    `reply = client.messages.create(model=${quoted(model)}, max_tokens=200, messages=messages)`,
    "print(reply.content[0].text)",
  ],
  "Claude Code": ({ origin, model }) => [
    `export ANTHROPIC_BASE_URL=${shell(origin)} ANTHROPIC_AUTH_TOKEN=$TACHO_KEY`,
    `export ANTHROPIC_MODEL=${shell(model)} ANTHROPIC_DEFAULT_HAIKU_MODEL=${shell(model)}`,
    "export CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC=1",
    "claude",
  ],
  Codex: ({ url, model }) => [
    "# In ~/.codex/config.toml",
    `model = ${quoted(model)}`,
    'model_provider = "tacho"',
    "",
    "[model_providers.tacho]",
    'name = "Tacho"',
    `base_url = ${quoted(url)}`,
    'env_key = "TACHO_KEY"',
    'wire_api = "responses"',
  ],
  "Any app that reads OpenAI's variables": ({ url }) => [
    `export OPENAI_BASE_URL=${shell(url)} OPENAI_API_KEY=$TACHO_KEY`,
  ],
};

const chosen = { client: "curl", model: "" };

/**
 * The names that a client can ask for, with those that are in service first.
 * @type {(models: Model[]) => string[]}
 */
export function askableModels(models) {
  const named = models.filter((model) => !model.is_pattern);
  return named
    .toSorted((a, b) => Number(b.in_service) - Number(a.in_service))
    .map(({ name }) => name);
}

/** @type {(models: Model[]) => Child} */
export function snippet(models) {
  const names = askableModels(models);
  const model = names.includes(chosen.model) ? chosen.model : (names[0] ?? "MODEL");
  const url = caller.base_url;
  const text = CLIENTS[chosen.client]({ url, origin: url.replace(/\/v1$/, ""), model }).join("\n");
  /** @type {(label: string, key: "client" | "model", values: string[], value: string) => Child} */
  const chooser = (label, key, values, value) => {
    const onchange = (/** @type {Event} */ event) => {
      chosen[key] = valueOf(event);
      redraw();
    };
    return labelled(
      label,
      dropdown(
        values.map((each) => [each]),
        value,
        { "aria-label": label, onchange },
      ),
    );
  };
  const onclick = async (/** @type {Event} */ { target }) => {
    const shown = /** @type {Element} */ (target).closest(".snippet")?.querySelector("pre");
    if (shown) toast((await copy(shown)) ? "Copied." : "Selected. Copy it with your keyboard.");
  };
  return h(
    "div",
    { class: "snippet", "data-key": "snippet" },
    h(
      "div",
      { class: "row" },
      chooser("Client", "client", Object.keys(CLIENTS), chosen.client),
      chooser("Model", "model", names, model),
      button("Copy", onclick),
    ),
    h("pre", {}, h("code", {}, text)),
    note("First put a key in the variable that it reads: ", code("export TACHO_KEY=tacho_…")),
  );
}

/**
 * Copies an element's text, and tells whether it could.
 * @type {(shown: Element) => Promise<boolean>}
 */
export async function copy(shown) {
  try {
    await navigator.clipboard.writeText(shown.textContent ?? "");
    return true;
  } catch {
    // A page served by plain HTTP from another machine has no clipboard.
    getSelection()?.selectAllChildren(shown);
    return false;
  }
}
