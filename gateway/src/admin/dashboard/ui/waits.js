// The time to first token of a group of requests, some of which may never have had one.

import { counted, duration } from "../lib/format.js";

/** @typedef {{ttft_ms: Spread | null, wait_ms: Spread | null, unanswered: number}} Waits */

/**
 * A request that got no token waited at least as long as it ran. Leaving those out would make an engine
 * look fastest when it is too slow for anyone to wait for.
 * @type {(waits: Waits, quantile: "p50" | "p95") => {ms: number, isLowerBound: boolean} | null}
 */
export function firstToken({ ttft_ms: answered, wait_ms: all, unanswered }, quantile) {
  // Requests that were given up at once lower the bound below what is known of the others.
  if (all && (unanswered === 0 || !answered || all[quantile] > answered[quantile])) {
    return { ms: all[quantile], isLowerBound: unanswered > 0 };
  }
  return answered && { ms: answered[quantile], isLowerBound: false };
}

/** @type {(waits: Waits, quantile: "p50" | "p95") => string | null} */
export function firstTokenText(waits, quantile) {
  const found = firstToken(waits, quantile);
  return found && `${found.isLowerBound ? "≥ " : ""}${duration(found.ms)}`;
}

/** @type {(waits: Waits) => string | false} */
export function unansweredRemark({ unanswered }) {
  return unanswered > 0 && `${counted(unanswered, "request")} never got one`;
}
