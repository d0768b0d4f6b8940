// A small chat under one of the caller's keys, with the reply's receipt beside it. Nothing typed here is stored.

import { ApiError } from "../lib/api.js";
import { administers, caller, chosenTenant, controls, ownTenants } from "../lib/caller.js";
import { streamChat } from "../lib/chat.js";
import { h } from "../lib/dom.js";
import { SETTLED_INTERVAL_MS, read, refreshAll } from "../lib/resources.js";
import { href, redraw } from "../lib/route.js";
import {
  choiceFilter,
  filters,
  labelled,
  searchFilter,
  tenantFilter,
  textFilter,
} from "../ui/filters.js";
import { modelNotices } from "../ui/health.js";
import {
  blank,
  button,
  card,
  empty,
  heading,
  linkButton,
  loaded,
  notice,
  pair,
} from "../ui/parts.js";
import { readExplanation, receiptTiles, runningTiles } from "../ui/receipts.js";
import { askableModels } from "../ui/snippets.js";

/** @typedef {{role: "user" | "assistant", content: string, reasoning: string}} Message */

const KEYS_OFFERED = 100;
const MAX_MESSAGES = 40;
const USUAL_MAX_TOKENS = 256;
const PROGRESS_INTERVAL_MS = 250;

const newChat = () => ({
  /** @type {Message[]} */
  messages: [],
  /** @type {AbortController | null} Set while a reply is on its way. */
  sending: null,
  /** @type {string | null} */
  requestId: null,
  /** @type {string | null} */
  problem: null,
});

let chat = newChat();

/** @type {() => void} */
export function forgetChat() {
  chat.sending?.abort();
  chat = newChat();
  redraw();
}

/** @type {Page} */
export function playground(query) {
  const tenant = chosenTenant(query);
  const owner = tenant && !administers(tenant) ? caller.name : null;
  const usable = { tenant, owner, state: "active" };
  const offered = read("keys_list", {
    ...usable,
    search: query.get("search"),
    order: "newest",
    limit: KEYS_OFFERED,
  });
  // A key that a link names counts only if it is of the tenant that the page shows.
  const named = query.has("key") ? read("keys_list", { ...usable, id: query.get("key") }) : null;
  const [chosen] = named?.data?.data.filter(controls) ?? [];
  const listed = offered.data?.data.filter((key) => controls(key) && key.id !== chosen?.id) ?? [];
  const keys = chosen ? [chosen, ...listed] : listed;
  // Nobody's key is spent from unless it was chosen, or is the caller's own or the only one.
  const usual =
    keys.find((key) => key.owner !== null && key.owner === caller.name) ??
    (keys.length === 1 ? keys[0] : null);
  const keyId = named ? chosen?.id : usual?.id;
  const models = keyId ? read("keys_models", { id: keyId }) : null;
  const askable = askableModels(models?.data?.data ?? []);
  const model = query.get("model") ?? askable[0];
  const keyOptions = keys.map((key) => [
    key.id,
    [!tenant && key.tenant, key.name ?? key.id].filter(Boolean).join(" · "),
  ]);
  const names = askable.map((name) => [name]);
  const hasPatterns = models?.data?.data.some((each) => each.is_pattern);
  const maxTokens = Number(query.get("max_tokens") ?? USUAL_MAX_TOKENS);
  const content = () => {
    if (!keyId && keys.length === 0)
      return empty(
        "No key to use",
        "The playground spends from a key, as any client would.",
        linkButton("Get a key", href("keys", { tenant })),
      );
    if (!keyId || !models) return empty("Choose a key", "Its limits apply, and it is charged.");
    return loaded(models, "The models", ({ data }) => [
      modelNotices(data.filter(({ name }) => name === model)),
      pair(
        "chat",
        chatCard(model ? { keyId, model, maxTokens } : null),
        card("Receipt", receiptLink(), receipt()),
      ),
    ]);
  };
  return [
    heading(
      "Playground",
      "A real request: it is limited, charged and given a receipt, with the tag source=playground.",
    ),
    filters(
      tenantFilter(tenant, ownTenants()),
      (offered.data?.next || query.has("search")) &&
        searchFilter("Find a key", `Among more than ${KEYS_OFFERED}`),
      choiceFilter("Key", "key", [...(keyId ? [] : [["", "Choose…"]]), ...keyOptions], keyId ?? ""),
      hasPatterns
        ? textFilter("Model", "model", { list: "models", placeholder: model })
        : choiceFilter("Model", "model", names, model),
      textFilter("Most output tokens", "max_tokens", {
        type: "number",
        min: 1,
        placeholder: USUAL_MAX_TOKENS,
      }),
    ),
    loaded(named ?? offered, "The keys", content),
  ];
}

/** @typedef {{keyId: string, model: string, maxTokens: number}} Settings */

/** @type {(settings: Settings | null) => Child} */
function chatCard(settings) {
  const onsubmit = (/** @type {Event} */ event) => {
    event.preventDefault();
    const box = /** @type {HTMLFormElement} */ (event.currentTarget).getElementsByTagName(
      "textarea",
    )[0];
    if (settings && !chat.sending && box.value.trim()) ask(settings, box);
  };
  const onkeydown = (/** @type {Event} */ event) => {
    if (
      !(event instanceof KeyboardEvent) ||
      event.key !== "Enter" ||
      event.shiftKey ||
      event.isComposing
    )
      return;
    event.preventDefault();
    /** @type {HTMLTextAreaElement} */ (event.target).form?.requestSubmit();
  };
  const message = (/** @type {Message} */ { role, content, reasoning }) =>
    h(
      "div",
      { class: `message ${role}` },
      h("small", {}, role === "user" ? "You" : "Model"),
      reasoning && h("p", { class: "note" }, reasoning),
      h("p", {}, content),
    );
  const stop = chat.sending && button("Stop", () => chat.sending?.abort());
  const send = h(
    "button",
    { class: "primary", "aria-disabled": String(!settings || chat.sending !== null) },
    "Send",
  );
  const box = h("textarea", {
    rows: 3,
    placeholder: "Enter sends, and Shift+Enter begins a line",
    onkeydown,
  });
  return card(
    "Chat",
    chat.messages.length > 0 && button("Start over", forgetChat, "small"),
    h(
      "div",
      {
        class: "messages",
        role: "log",
        "aria-label": "Messages",
        "aria-busy": String(chat.sending !== null),
      },
      chat.messages.map(message),
    ),
    h("div", { role: "alert" }, chat.problem && notice("bad", chat.problem)),
    !settings && notice("warn", "This key may use no model that has a name."),
    h(
      "form",
      { class: "stack", onsubmit },
      labelled("Message", box),
      h("div", { class: "actions" }, stop, send),
    ),
  );
}

/** @type {(settings: Settings, box: HTMLTextAreaElement) => Promise<void>} */
async function ask({ keyId, model, maxTokens }, box) {
  const own = chat;
  /** @type {Message} */
  const question = { role: "user", content: box.value, reasoning: "" };
  /** @type {Message} */
  const reply = { role: "assistant", content: "", reasoning: "" };
  const earlier = own.messages.slice(2 - MAX_MESSAGES);
  const messages = [...earlier, question].map(({ role, content }) => ({ role, content }));
  const sending = new AbortController();
  Object.assign(own, {
    messages: [...earlier, question, reply],
    sending,
    requestId: null,
    problem: null,
  });
  box.value = "";
  redraw();
  const text = (/** @type {unknown} */ part) => (typeof part === "string" ? part : "");
  try {
    await streamChat(keyId, { model, messages, max_tokens: maxTokens }, sending.signal, {
      onStart(id) {
        own.requestId = id;
        redraw();
      },
      onDelta(delta) {
        reply.content += text(delta.content);
        reply.reasoning += text(delta.reasoning_content ?? delta.reasoning);
        redraw();
      },
    });
  } catch (error) {
    if (error instanceof ApiError) own.requestId ??= error.requestId;
    if (!sending.signal.aborted) own.problem = /** @type {Error} */ (error).message;
    // A question that got nothing goes back into the box, to be sent again.
    if (!reply.content && !reply.reasoning && own === chat) {
      own.messages = earlier;
      box.value ||= question.content;
    }
  }
  own.sending = null;
  refreshAll();
}

/** @type {() => Child} */
const receiptLink = () =>
  chat.requestId && linkButton("Open in full", href("requests", { id: chat.requestId }), "small");

/** @type {() => Child} */
function receipt() {
  const id = chat.requestId;
  if (!id)
    return blank(
      chat.sending ? "Waiting for the first token…" : "It fills in as the reply streams.",
    );
  return loaded(
    readExplanation(id, PROGRESS_INTERVAL_MS),
    "The receipt",
    ({ running, refusal, sentences }) => {
      if (running) return runningTiles(running);
      if (refusal) return blank("It was refused, so it has no receipt and nothing was charged.");
      const cache = sentences
        .filter(({ topic }) => topic === "cache")
        .map(({ text }) => h("p", { class: "note" }, text));
      return loaded(
        read("requests_read", { id }, { intervalMs: SETTLED_INTERVAL_MS }),
        "The receipt",
        (found) => [receiptTiles(found), cache],
      );
    },
  );
}
