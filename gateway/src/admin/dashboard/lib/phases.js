// Divides a receipt's time into phases, in the order in which they happened.

/** @typedef {{label: string, tone: string, start: number, ms: number}} Span */
/** @typedef {[label: string, tone: string, end: number]} Phase Each begins where the one before it ends. */

// A shorter wait between two phases is only the gateway's own work.
const MIN_WAIT_MS = 1;

/** @type {(receipt: Receipt) => Span[]} */
export function byGateway({ latency, attempts }) {
  const total = latency.total_ms;
  if (total === null) return [];
  const budget = latency.budget_wait_ms ?? 0;
  const last = attempts.at(-1);
  /** @type {Phase[]} */
  const phases = budget > 0 ? [["Budget wait", "idle", budget]] : [];
  if (!last) return inTurn([...phases, ["Queue", "warn", total]]);

  if (last.start_ms === null) {
    // An older receipt has only the lengths, so the order of these two is not known.
    const isRetried = attempts.length > 1;
    const sent = isRetried ? total - last.ms : budget + (latency.queue_ms ?? 0);
    phases.push([isRetried ? "Queue and earlier attempts" : "Queue", "warn", sent]);
  } else {
    phases.push(
      ...attempts.flatMap((attempt, index) => untilAttempt(attempt, attempts[index - 1], budget)),
    );
  }
  // After its last attempt has failed, a request may wait for another and never get it.
  const ended = last.error && last.start_ms !== null ? last.start_ms + last.ms : total;
  const hasWaitedAfter = total - ended >= MIN_WAIT_MS;
  phases.push(...ofLastAttempt(last, latency, hasWaitedAfter ? ended : total));
  if (hasWaitedAfter) phases.push(["Wait for another attempt", "warn", total]);
  return inTurn(phases);
}

/** @type {(attempt: Attempt, previous: Attempt | undefined, budget: number) => Phase[]} */
function untilAttempt({ start_ms: start, queue_ms: queue, load_ms: load = 0 }, previous, budget) {
  const sent = start ?? 0;
  const queuedAt = sent - load - (queue ?? 0);
  const free = previous ? (previous.start_ms ?? 0) + previous.ms : budget;
  /** @type {(Phase | false | undefined)[]} */
  const phases = [
    previous && ["Failed attempt", "bad", free],
    queuedAt - free >= MIN_WAIT_MS && [
      previous ? "Pause before retry" : "In the gateway",
      "idle",
      queuedAt,
    ],
    (queue ?? 0) >= MIN_WAIT_MS && ["Queue", "warn", sent - load],
    load > 0 && ["Loading the model", "idle", sent],
  ];
  return phases.filter((phase) => phase !== false && phase !== undefined);
}

/** @type {(attempt: Attempt, latency: Receipt["latency"], end: number) => Phase[]} */
function ofLastAttempt({ error, long_gaps: gaps = [] }, latency, end) {
  // A first token that the engine timed is no moment on the gateway's clock.
  const first = latency.ttft_source === "gateway" ? latency.ttft_ms : null;
  if (first === null)
    return [error ? ["Failed attempt", "bad", end] : ["Upstream call", "idle", end]];
  /** @type {(gap: LongGap) => Phase[]} */
  const untilItsEnd = (gap) => [
    ["Decode", "first", gap.start_ms],
    ["Long gap", "still", gap.start_ms + gap.ms],
  ];
  return [["Prefill", "second", first], ...gaps.flatMap(untilItsEnd), ["Decode", "first", end]];
}

/** @type {(phases: Phase[], start?: number) => Span[]} */
function inTurn(phases, start = 0) {
  return phases.flatMap(([label, tone, end]) => {
    if (end <= start) return [];
    const span = { label, tone, start, ms: end - start };
    start = end;
    return [span];
  });
}

/**
 * Its prefill ends at the first token, where the gateway saw one.
 * @type {(receipt: Receipt, gateway: Span[]) => Span[]}
 */
export function byEngine({ engine }, gateway) {
  const [prefill, decode] = [engine.prefill_ms ?? 0, engine.decode_ms ?? 0];
  const seen = gateway.find(({ label }) => label === "Prefill");
  const call = gateway.find(({ label }) => label === "Upstream call");
  const start = Math.max(seen ? seen.start + seen.ms - prefill : (call?.start ?? 0), 0);
  /** @type {Phase[]} */
  const phases = [
    ["Prefill", "second", start + prefill],
    ["Decode", "first", start + prefill + decode],
  ];
  return inTurn(phases, start);
}

/**
 * What the gateway infers of the phases above them.
 * @type {(receipt: Receipt, gateway: Span[]) => Span[]}
 */
export function causes({ attempts, cache, stalls, flags }, gateway) {
  const prefill = gateway.find(({ label }) => label === "Prefill" || label === "Upstream call");
  const spans = [];
  // The built-in engine's load is measured, and is a phase of its own.
  if (prefill && flags.includes("cold_load") && attempts.at(-1)?.load_ms === undefined) {
    spans.push({ ...prefill, label: "Loading the model, and prefill", tone: "idle" });
  } else if (prefill && cache?.lost_ms) {
    const ms = Math.min(cache.lost_ms, prefill.ms);
    // What was not cached is the end of the prompt, and is computed last.
    const start = prefill.label === "Prefill" ? prefill.start + prefill.ms - ms : prefill.start;
    spans.push({ label: "Cache miss", tone: "cause", start, ms });
  }
  // A receipt has the sum of the stalls, so they get a place only if other prompts explain nearly all.
  if (stalls?.ms && stalls.ms >= 9 * (stalls.unexplained_ms ?? 0)) {
    const gaps = gateway.filter(({ label }) => label === "Long gap");
    spans.push(
      ...gaps.map((gap) => ({ ...gap, label: "Another prompt's prefill", tone: "cause" })),
    );
  }
  return spans;
}
