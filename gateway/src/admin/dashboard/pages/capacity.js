// How much load each engine takes before its models miss their objectives.

import { count, duration, percent, roughly } from "../lib/format.js";
import { periodOf } from "../lib/period.js";
import { LAST_DAY, readReport } from "../lib/reports.js";
import { pick } from "../lib/route.js";
import { meter } from "../ui/charts.js";
import {
  covered,
  engineFilter,
  filters,
  modelFilter,
  periodFilter,
  within,
} from "../ui/filters.js";
import { card, code, empty, heading, joined, loaded, notice, tiles } from "../ui/parts.js";
import { table } from "../ui/table.js";

/** @type {Page} */
export function capacity(query) {
  const period = periodOf(query, LAST_DAY);
  const report = readReport("performance_capacity", pick(query, ["model", "upstream"]), period);
  const advice = [
    "A model needs an objective in the configuration, such as ",
    code("slo = { ttft_ms = 2000, itl_ms = 50 }"),
    ", and some traffic.",
  ];
  const cards = (/** @type {PeriodReport<Capacity>} */ { data }) =>
    data.length > 0 ? data.map(capacityCard) : empty("Nothing to judge", advice);
  return [
    heading("Capacity", [
      "Goodput is the share of requests that met their model's objective. ",
      covered(report?.data ?? null, period),
    ]),
    filters(modelFilter(), engineFilter(), periodFilter(period)),
    within(period, () => report && loaded(report, "The capacity", cards)),
  ];
}

/** @type {(capacity: Capacity) => Child} */
function capacityCard(found) {
  const { slo, levels } = found;
  const objective =
    slo &&
    joined([
      slo.ttft_ms !== null && `first token within ${duration(slo.ttft_ms)}`,
      slo.itl_ms !== null && `${duration(slo.itl_ms)} a token`,
      `for ${percent(slo.target)}`,
    ]);
  const goodput = (/** @type {Level} */ { goodput: share }) =>
    share === null
      ? "Too few to tell"
      : [
          percent(share),
          meter(`Goodput ${percent(share)}`, share, share >= (slo?.target ?? 1) ? "good" : "bad"),
        ];
  /** @type {(title: string, figure: "requests" | "slow" | "failed" | "abandoned" | "refused") => Column<Level>} */
  const counts = (title, figure) => [title, (level) => count(level[figure]), "number"];
  return card(
    `${found.model} on ${found.upstream}`,
    objective,
    found.unknown && notice("idle", found.unknown),
    slo &&
      tiles([
        ["Goodput", percent(found.goodput), `of ${count(found.requests)} requests`],
        [
          "Holds at",
          count(found.holds_at),
          found.breaks_at !== null && `It breaks at ${found.breaks_at} at once`,
        ],
        [
          "Headroom",
          roughly(found.headroom),
          `${roughly(found.recent_concurrency)} at once in the last 15 minutes`,
        ],
        [
          "Concurrency to set",
          count(found.concurrency),
          found.concurrency !== null && "for this mix of prompts",
        ],
      ]),
    levels.length > 0 &&
      table(levels, [
        [
          "At once",
          (level) =>
            level.up_to > level.concurrency
              ? `${level.concurrency} to ${level.up_to}`
              : String(level.concurrency),
        ],
        ["Goodput", goodput, "limits"],
        counts("Requests", "requests"),
        counts("Slow", "slow"),
        counts("Failed", "failed"),
        counts("Abandoned", "abandoned"),
        counts("Refused", "refused"),
      ]),
  );
}
