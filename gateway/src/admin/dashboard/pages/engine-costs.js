// What one's own engines cost, who used them, and when a hosted model would be cheaper.

import { h } from "../lib/dom.js";
import { count, duration, percent, roughly } from "../lib/format.js";
import { periodOf } from "../lib/period.js";
import { LAST_DAY, readReport } from "../lib/reports.js";
import { pick } from "../lib/route.js";
import { amount } from "../ui/amounts.js";
import {
  choiceFilter,
  covered,
  engineFilter,
  filters,
  periodFilter,
  textFilter,
  within,
} from "../ui/filters.js";
import { GROUPINGS, groupColumn } from "../ui/groupings.js";
import {
  card,
  code,
  empty,
  heading,
  joined,
  loaded,
  name,
  note,
  notice,
  tiles,
} from "../ui/parts.js";
import { table } from "../ui/table.js";

const MAX_ROWS_SHOWN = 50;

/** @type {Page} */
export function engineCosts(query) {
  const period = periodOf(query, LAST_DAY);
  const groupBy = query.get("group_by") ?? "tenant";
  const parameters = { group_by: groupBy, ...pick(query, ["upstream", "compare"]) };
  const report = readReport("performance_costs", parameters, period);
  const advice = [
    "Give an upstream what it costs to run, such as ",
    code("hourly_cost = 2.50"),
    ", in the configuration.",
  ];
  const cards = (/** @type {PeriodReport<UpstreamCost>} */ { data }) =>
    data.length > 0
      ? data.map((engine) => costCard(engine, groupBy))
      : empty("No engine has a cost", advice);
  return [
    heading("Engine costs", [
      "Each engine's bill, shared by the time that requests took. Nobody is charged by it. ",
      covered(report?.data ?? null, period),
    ]),
    filters(
      choiceFilter("Group by", "group_by", GROUPINGS, groupBy),
      engineFilter(),
      textFilter("Compare with", "compare", { list: "models", placeholder: "A priced model" }),
      periodFilter(period),
    ),
    within(period, () => report && loaded(report, "The costs", cards)),
  ];
}

/** @type {(rates: PerMillion | null | undefined) => Child} */
function bySide(rates) {
  return joined([
    rates?.input && [amount(rates.input), " input"],
    rates?.output && [amount(rates.output), " output"],
  ]);
}

/** @type {(engine: UpstreamCost, groupBy: string) => Child} */
function costCard(engine, groupBy) {
  const [title, label] = groupColumn(groupBy, null);
  const rows = engine.rows.toSorted((a, b) => Number(b.cost) - Number(a.cost));
  const rest = rows.slice(MAX_ROWS_SHOWN);
  /** @type {(figure: "requests" | "input_tokens" | "output_tokens") => (row: CostRow) => Child} */
  const ofRequests = (figure) => (row) => row.kind === "requests" && count(row[figure]);
  return card(
    engine.upstream,
    h("span", {}, amount(engine.hourly_cost), " an hour"),
    engine.unknown.length > 0 &&
      notice("idle", engine.unknown.join(" ").replace("as `compare`", "under Compare with")),
    tiles([
      ["Bill", amount(engine.cost), "for the period"],
      ["In use", percent(engine.utilization), "of the time"],
      ["A million tokens", amount(engine.per_million?.blended), bySide(engine.per_million)],
      [
        "The same at full use",
        amount(engine.at_full_use?.per_million.blended),
        bySide(engine.at_full_use?.per_million),
      ],
    ]),
    engine.break_even && breakEven(engine.break_even),
    table(rows.slice(0, MAX_ROWS_SHOWN), [
      [
        title,
        (row) =>
          row.kind === "requests" ? label(row) : note(row.kind === "idle" ? "Idle" : "Unknown"),
      ],
      ["Requests", ofRequests("requests"), "number"],
      ["Input", ofRequests("input_tokens"), "number"],
      ["Output", ofRequests("output_tokens"), "number"],
      ["Time", (row) => duration(row.seconds * 1000), "number"],
      ["Share of the bill", (row) => amount(row.cost), "number"],
    ]),
    rest.length > 0 &&
      note(
        `${count(rest.length)} smaller rows have the other `,
        amount(rest.reduce((sum, row) => sum + Number(row.cost), 0).toFixed(9)),
        ".",
      ),
  );
}

/** @type {(comparison: BreakEven) => Child} */
function breakEven({
  model,
  hosted_cost: hosted,
  traffic_multiple: multiple,
  requests_per_hour: hourly,
  share_of_full_use: share,
}) {
  const verdict =
    share !== null && share > 1
      ? "Even at full use, this engine would cost more."
      : `This engine is the cheaper from ${roughly(multiple)} times this traffic, which is ${roughly(hourly)} requests an hour${share === null ? "" : ` and ${percent(share)} of full use`}.`;
  return notice(
    "first",
    "On ",
    name(model),
    ", the same tokens would have cost ",
    amount(hosted),
    `. ${verdict}`,
  );
}
