// Tokens and cost, for any period and grouped by anything.

import { caller, chosenTenant, ownTenants, seesAllOf } from "../lib/caller.js";
import {
  compact,
  count,
  counted,
  dayAndClock,
  money,
  plainMoney,
  quantity,
  spaced,
} from "../lib/format.js";
import { periodOf } from "../lib/period.js";
import { SLOW_INTERVAL_MS, read } from "../lib/resources.js";
import { pick } from "../lib/route.js";
import {
  amount,
  cachedRemark,
  cost,
  costCell,
  estimatedRemark,
  tokens,
  unpricedRemark,
} from "../ui/amounts.js";
import { bars, chartCard } from "../ui/charts.js";
import { download } from "../ui/download.js";
import {
  choiceFilter,
  covered,
  engineFilter,
  filters,
  modelFilter,
  moreFilters,
  periodFilter,
  tenantFilter,
  textFilter,
  within,
} from "../ui/filters.js";
import { endUserLink, keyLink, tenantLink } from "../ui/links.js";
import { localPage } from "../ui/pager.js";
import {
  button,
  card,
  empty,
  heading,
  joined,
  loaded,
  name,
  note,
  notice,
  tiles,
} from "../ui/parts.js";
import { remarked, table } from "../ui/table.js";

const DIMENSIONS = new Map([
  ["tenant", "Tenant"],
  ["key", "Key"],
  ["end_user", "End user"],
  ["model", "Model asked for"],
  ["served_model", "Model that served"],
  ["upstream", "Engine"],
  ["unit", "Unit of price"],
  ["tag", "Tag"],
  ["session", "Session"],
  ["hour", "Hour"],
  ["day", "Day"],
  ["month", "Month"],
]);
const TIMES = ["hour", "day", "month"];
const GROUP_PARAMETERS = ["by", "then", "and"];
const RARE_FILTERS = ["key_id", "end_user", "upstream", "tag", "session"];
const ORDERS = [
  ["", "Time, then cost"],
  ["cost", "Cost"],
  ["tokens", "Tokens"],
  ["requests", "Requests"],
];
const MAX_ROWS = 5000;

/** @type {Page} */
export function usage(query) {
  const tenant = chosenTenant(query);
  const period = periodOf(query, "month");
  const chosen = GROUP_PARAMETERS.map(
    (key, index) => query.get(key) ?? (index > 0 ? "" : tenant ? "model" : "tenant"),
  );
  const tagName = query.get("tag_name");
  const groups = [...new Set(chosen.filter(Boolean))].map((each) =>
    each === "tag" && tagName ? `tag:${tagName}` : each,
  );
  const scope = { tenant, tz: period.zone, ...pick(query, ["model", ...RARE_FILTERS]) };
  const options = { period, intervalMs: SLOW_INTERVAL_MS };
  const total = period.problem ? null : read("usage_report", scope, options);
  const save = (/** @type {string} */ format, /** @type {string} */ fileName) => () =>
    download(
      "usage_report",
      { ...scope, ...period.parameters(), group_by: groups.join(), format },
      fileName,
    );
  const groupFilter = (/** @type {number} */ index) =>
    choiceFilter(
      ["Group by", "Then by", "And by"][index],
      GROUP_PARAMETERS[index],
      [...(index > 0 ? [["", "Nothing"]] : []), ...DIMENSIONS],
      chosen[index],
    );
  const rows = () =>
    read("usage_report", { ...scope, group_by: groups.join(), limit: MAX_ROWS }, options);
  return [
    heading(
      "Usage",
      covered(total?.data ?? null, period),
      !period.problem && [
        button("Download CSV", save("csv", "usage.csv")),
        // FOCUS has no column for a session, and would bill usage with two tags twice.
        !groups.includes("session") &&
          !groups.includes("tag") &&
          button("Download FOCUS", save("focus", "usage-focus.csv")),
      ],
    ),
    filters(
      periodFilter(period, { hasAllTime: true }),
      tenantFilter(tenant, ownTenants()),
      groupFilter(0),
      groupFilter(1),
      (chosen[1] || chosen[2]) && groupFilter(2),
      chosen.includes("tag") &&
        textFilter("Name of the tag", "tag_name", { placeholder: "Every tag" }),
      moreFilters(
        ["model", "order", ...RARE_FILTERS],
        modelFilter(),
        engineFilter(),
        textFilter("Key id", "key_id"),
        (tenant === null || seesAllOf(tenant)) && textFilter("End user", "end_user"),
        textFilter("With the tag", "tag", { placeholder: "team=search" }),
        textFilter("Session", "session"),
        choiceFilter("Order by", "order", ORDERS),
      ),
    ),
    within(period, () => [
      total && loaded(total, "The totals", totals),
      loaded(rows(), "The groups", (report) =>
        breakdown(report, groups, tenant, query.get("order")),
      ),
    ]),
  ];
}

/** @type {(row: Usage) => number} */
const estimated = (row) => row.estimated_input_tokens + row.estimated_output_tokens;

/** @type {(report: UsageReport) => Child} */
function totals({ data: [total], silent_replicas: silent }) {
  const missing =
    silent.length > 0 &&
    notice(
      "warn",
      `These figures may lack the latest receipts of ${silent.join(", ")}, which did not answer.`,
    );
  if (!total) return missing;
  const adjusted = Number(total.adjusted_cost) !== 0 && [
    "with ",
    amount(total.adjusted_cost),
    " of adjustments",
  ];
  const guessed = total.unpriced_usage_requests > 0 && [
    amount(total.unpriced_usage_cost),
    " at the nearest rates",
  ];
  return [
    missing,
    tiles([
      [
        "Cost",
        cost(total, estimated(total) > 0),
        joined([unpricedRemark(total), adjusted, guessed]),
      ],
      ["Requests", count(total.requests), `${count(total.ok_requests)} succeeded`],
      [
        "Input tokens",
        tokens(total.input_tokens, total.estimated_input_tokens),
        joined([
          cachedRemark(total.input_tokens, total.cached_input_tokens, total.cached_unknown_tokens),
          estimatedRemark(total.estimated_input_tokens),
        ]),
      ],
      [
        "Output tokens",
        tokens(total.output_tokens, total.estimated_output_tokens),
        joined([
          total.reasoning_tokens > 0 && `${count(total.reasoning_tokens)} of reasoning`,
          estimatedRemark(total.estimated_output_tokens),
        ]),
      ],
    ]),
  ];
}

/** @type {(rows: Usage[], time: string | undefined, order: string | null) => Usage[]} */
function sorted(rows, time, order) {
  /** @type {(figure: (row: Usage) => number) => (a: Usage, b: Usage) => number} */
  const falling = (figure) => (a, b) => figure(b) - figure(a);
  const [byCost, byTokens] = [
    falling((row) => Number(row.cost)),
    falling((row) => row.total_tokens),
  ];
  if (order === "requests") return rows.toSorted(falling((row) => row.requests));
  if (order === "tokens") return rows.toSorted(byTokens);
  // The API gives the rows in order of time, which the text of an hour does not tell when clocks go back.
  const times = new Map(rows.map((row, index) => [time && !order ? row[time] : null, index]));
  const place = (/** @type {Usage} */ row) => times.get(time && !order ? row[time] : null) ?? 0;
  return rows.toSorted((a, b) => place(a) - place(b) || byCost(a, b) || byTokens(a, b));
}

/** @type {(group: string, tenant: string | null) => Column<Usage>} */
function labelColumn(group, tenant) {
  /** @type {Record<string, (row: Usage) => Child>} */
  const special = {
    tenant: (row) => tenantLink(row.tenant),
    key: (row) => keyLink(row.tenant ?? tenant, row.key_id, row.key_name),
    end_user: (row) => endUserLink(row.tenant ?? tenant, row.end_user),
    unit: (row) => row.unit && spaced(row.unit),
    hour: (row) => dayAndClock(row.hour),
  };
  const cell = special[group] ?? ((row) => name(row[group]));
  return [
    DIMENSIONS.get(group) ?? `Tag ${group.slice("tag:".length)}`,
    (row) => cell(row) || note("None"),
  ];
}

/** @type {(report: UsageReport, groups: string[], tenant: string | null, order: string | null) => Child} */
function breakdown({ data, next }, groups, tenant, order) {
  if (data.length === 0)
    return empty("No usage in this period", "Choose a longer one, or fewer filters.");
  const time = groups.find((group) => TIMES.includes(group));
  const { rows, links } = localPage(sorted(data, time, order));
  // What is counted by the request stands in only one of a group's units, where it would mislead.
  /** @type {Column<Usage>[]} */
  const figures = groups.includes("unit")
    ? [
        ["Quantity", (row) => quantity(row.quantity), "number"],
        ["Cost", (row) => (row.cost === null ? "No price" : amount(row.cost)), "number"],
      ]
    : [
        ["Requests", (row) => count(row.requests), "number"],
        [
          "Input",
          (row) =>
            remarked(
              tokens(row.input_tokens, row.estimated_input_tokens),
              cachedRemark(row.input_tokens, row.cached_input_tokens, row.cached_unknown_tokens),
            ),
          "number",
        ],
        ["Output", (row) => tokens(row.output_tokens, row.estimated_output_tokens), "number"],
        [
          "Adjusted",
          (row) =>
            joined([
              row.adjusted_tokens !== 0 && `${count(row.adjusted_tokens)} tokens`,
              Number(row.adjusted_cost) !== 0 && amount(row.adjusted_cost),
            ]),
          "number",
        ],
        ["Provider's cost", (row) => money(row.provider_cost, "USD"), "number"],
        ["Cost", (row) => costCell(row, estimated(row) > 0), "number"],
      ];
  const overlaps = groups.includes("tag");
  return [
    next &&
      notice(
        "warn",
        `There are more than ${counted(MAX_ROWS, "group")}, and these are not the largest. Narrow the report, or download it, which has them all.`,
      ),
    time && !next && !overlaps && !groups.includes("unit") && chart(data, time),
    card(
      "Groups",
      joined(
        [
          overlaps && "A request with several tags is in several rows.",
          groups.includes("session") && "Sessions cover only the receipts that are still kept.",
        ],
        " ",
      ),
      table(rows, [...groups.map((group) => labelColumn(group, tenant)), ...figures]),
      links,
    ),
  ];
}

/** @type {(rows: Usage[], time: string) => Child} */
function chart(rows, time) {
  const steps = Map.groupBy(rows, (row) => String(row[time]));
  if (steps.size < 2) return null;
  const hasCost = rows.some((row) => Number(row.cost) > 0);
  const figure = (/** @type {Usage} */ row) => (hasCost ? Number(row.cost) : row.total_tokens);
  const values = [...steps.values()].map((own) => own.reduce((sum, row) => sum + figure(row), 0));
  return chartCard(bars, {
    title: `${hasCost ? `Cost, ${caller.currency},` : "Tokens"} of each ${time} with usage`,
    labels: [...steps.keys()].map((label) => (time === "hour" ? dayAndClock(label) : label)),
    series: [{ label: hasCost ? "Cost" : "Tokens", tone: "first", values }],
    format: hasCost ? plainMoney : count,
    scaleFormat: hasCost ? plainMoney : compact,
  });
}
