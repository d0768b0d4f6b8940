// Streams that stood still during other requests' prefills, and the prompts that held them up.

import { chosenTenant, isOperator, ownTenants } from "../lib/caller.js";
import { count, duration, percent } from "../lib/format.js";
import { periodOf } from "../lib/period.js";
import { LAST_DAY, readReport } from "../lib/reports.js";
import { pick } from "../lib/route.js";
import { receiptCost, receiptTokens } from "../ui/amounts.js";
import {
  covered,
  engineFilter,
  filters,
  modelFilter,
  periodFilter,
  tenantFilter,
  within,
} from "../ui/filters.js";
import { blank, card, empty, heading, loaded, name, tiles } from "../ui/parts.js";
import { rowLink } from "../ui/receipts.js";
import { remarked, table } from "../ui/table.js";

/** @type {Page} */
export function stalls(query) {
  const tenant = chosenTenant(query);
  const period = periodOf(query, LAST_DAY);
  const parameters = { tenant, ...pick(query, ["model", "upstream"]) };
  const report = readReport("performance_stalls", parameters, period);
  const about =
    "While an engine computes a long prompt, its other streams stand still. These are inferences. ";
  return [
    heading("Stalls", [about, covered(report?.data ?? null, period)]),
    filters(
      tenantFilter(tenant, ownTenants()),
      modelFilter(),
      isOperator() && engineFilter(),
      periodFilter(period),
    ),
    within(period, () => report && loaded(report, "The stalls", ranking)),
  ];
}

/** @type {(report: StallReport) => Child} */
function ranking(report) {
  const { timed_requests: timed, stalled_requests: stalled } = report;
  if (timed === 0 && report.causes.length === 0) {
    return empty(
      "No stream was timed",
      "Stalls are known only on your own engines, whose whole traffic Tacho sees.",
    );
  }
  /** @type {Column<Receipt>[]} */
  const which = [
    ["Time", (receipt) => rowLink(receipt, receipt.started_at)],
    ["Tenant", (receipt) => remarked(name(receipt.tenant), name(receipt.end_user))],
    ["Model", (receipt) => remarked(name(receipt.served_model), name(receipt.upstream))],
  ];
  const causes = table(report.causes, [
    ...which,
    [
      "Input",
      (receipt) =>
        remarked(
          receiptTokens(receipt, "input"),
          receipt.tokens.cached_input !== null && `${count(receipt.tokens.cached_input)} cached`,
        ),
      "number",
    ],
    ["Cost", receiptCost, "number"],
    ["Held others up", (receipt) => duration(receipt.stalls?.caused_ms), "number"],
  ]);
  const victims = table(report.stalled, [
    ...which,
    ["Total time", (receipt) => duration(receipt.latency.total_ms), "number"],
    ["Stood still", (receipt) => duration(receipt.stalls?.ms), "number"],
  ]);
  return [
    tiles([
      [
        "Streams stalled",
        count(stalled),
        timed > 0 && `${percent(stalled / timed)} of the ${count(timed)} that were timed`,
      ],
      ["Stood still", duration(report.stalled_ms), "during other prompts' prefills, added up"],
      ["Unexplained", duration(report.unexplained_ms), "beside no prefill that Tacho saw"],
    ]),
    card(
      "Prompts that held others up",
      "The worst first",
      report.causes.length > 0 ? causes : blank("None did."),
    ),
    card(
      "Streams that stood still",
      "The worst first",
      report.stalled.length > 0 ? victims : blank("None did."),
    ),
  ];
}
