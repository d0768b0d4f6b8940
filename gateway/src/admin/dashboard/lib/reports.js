// Reads the reports that judge an engine or a cache over a period.

import { SLOW_INTERVAL_MS, read } from "./resources.js";

/** The period of these reports unless another is chosen, in minutes. */
export const LAST_DAY = "1440";

/**
 * It gives null for a period that cannot be read.
 * @template {Operation} Name
 * @param {Name} operation
 * @param {Query} parameters
 * @param {Period} period
 * @returns {Resource<Replies[Name]> | null}
 */
export function readReport(operation, parameters, period) {
  if (period.problem) return null;
  // The API's own last day leaves out the time before the first receipt, which would pass for idle time.
  const chosen = period.choice === LAST_DAY ? undefined : period;
  return read(operation, parameters, { period: chosen, intervalMs: SLOW_INTERVAL_MS });
}
