// What an operator does to a running gateway: draining, reloading, benchmarking and stopping a request.

import { LONG_TIMEOUT_MS, call } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { METHODS, count, counted, duration, speed } from "../lib/format.js";
import { code, facts, name, notice } from "../ui/parts.js";
import { ask, tell } from "./dialog.js";
import { form, textField, wholeField } from "./fields.js";

/**
 * `stranded` are the models that would have nothing left in service.
 * @type {(upstream: Upstream, stranded: string[]) => void}
 */
export function drain(upstream, stranded) {
  ask({
    title: "Drain this engine?",
    action: "Drain",
    isDangerous: stranded.length > 0,
    content: [
      h(
        "p",
        {},
        h("strong", {}, name(upstream.name)),
        " gets no new requests until it is resumed. Those that it is running go on.",
      ),
      stranded.length > 0 &&
        notice("warn", `No other engine is in service for ${stranded.join(", ")}.`),
    ],
    async run() {
      await call("upstreams_drain", { name: upstream.name });
      return "The engine is drained.";
    },
  });
}

/** @type {(upstream: Upstream) => void} */
export function resume(upstream) {
  ask({
    title: "Resume this engine?",
    action: "Resume",
    content: h("p", {}, h("strong", {}, name(upstream.name)), " gets requests again."),
    async run() {
      await call("upstreams_resume", { name: upstream.name });
      return "The engine is resumed.";
    },
  });
}

/**
 * `replica` is the one that serves this page, in a cluster.
 * @type {(replica?: string | null) => void}
 */
export function reload(replica) {
  ask({
    title: "Reload the configuration?",
    action: "Reload",
    content: [
      h(
        "p",
        {},
        "Tacho reads its file and its certificates again. Running requests go on, and a file with a fault changes nothing.",
      ),
      replica &&
        notice(
          "warn",
          "Only the replica that takes this call reloads, which should be ",
          name(replica),
          ".",
        ),
    ],
    async run() {
      const { upstreams, models } = await call(
        "upstreams_reload",
        {},
        { timeoutMs: LONG_TIMEOUT_MS },
      );
      return `Reloaded: ${counted(upstreams, "engine")} and ${counted(models, "model")}.`;
    },
  });
}

/** @type {(upstream?: Upstream) => void} */
export function runBenchmark(upstream) {
  const fields = form({
    model: textField("Model", upstream?.models[0], {
      isRequired: true,
      attributes: { list: "models" },
    }),
    upstream: textField("Engine", upstream?.name, {
      attributes: { list: "engines", placeholder: "The least busy" },
    }),
    max_tokens: wholeField("Output tokens", 128, { min: 1 }),
  });
  ask({
    title: "Run a benchmark",
    action: "Run",
    content: [
      h(
        "p",
        {},
        "It sends one chat, which no tenant is charged for. A hosted provider bills it all the same.",
      ),
      fields.show(),
    ],
    async run() {
      const run = await call(
        "benchmarks_run",
        {},
        { body: fields.read(), timeoutMs: LONG_TIMEOUT_MS },
      );
      const result = facts([
        ["Engine", name(run.upstream)],
        ["Speed", speed(run.tokens_per_second), METHODS[run.method]],
        ["Output tokens", count(run.tokens)],
        ["Time to first token", duration(run.ttft_ms)],
        ["Inter-token latency", duration(run.itl_ms)],
        ["Requests beside it", count(run.in_flight)],
      ]);
      return () => tell("The benchmark's result", result);
    },
  });
}

/** @type {(request: Running) => void} */
export function stopRequest({ id, tenant }) {
  ask({
    title: "Stop this request?",
    action: "Stop request",
    isDangerous: true,
    content: h(
      "p",
      {},
      code(id),
      " ends with an error, and ",
      name(tenant),
      " is charged for what it has used.",
    ),
    async run() {
      await call("activity_stop", { id });
      return "The request is stopped.";
    },
  });
}
