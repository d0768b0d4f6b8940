// The causes of cache misses, ranked by what they lost.

import { chosenTenant, isOperator, ownTenants } from "../lib/caller.js";
import { capitalised, count, duration, spaced } from "../lib/format.js";
import { periodOf } from "../lib/period.js";
import { LAST_DAY, readReport } from "../lib/reports.js";
import { pick } from "../lib/route.js";
import { amount } from "../ui/amounts.js";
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
import { GROUPINGS, groupColumn } from "../ui/groupings.js";
import { requestLink } from "../ui/links.js";
import { localPage } from "../ui/pager.js";
import { card, empty, heading, loaded, note } from "../ui/parts.js";
import { remarked, table } from "../ui/table.js";

const RARE_FILTERS = ["upstream", "key_id", "end_user", "session"];
const MAX_ROWS = 1000;

/** @type {Record<string, string>} What a cause means, and what helps. */
const MEANINGS = {
  hit: "The cache had all that it could have had.",
  first_turn: "No earlier turn is known, so nothing counts as lost.",
  tools_changed: "Keep the tools, and their order, the same in every turn.",
  system_changed: "Keep times and ids out of the system prompt.",
  message_changed: "An earlier message was rewritten. Append in its place.",
  settings_changed: "A setting that shapes the prompt differs from the turn before.",
  moved: "The turn before went to another engine.",
  engine_restarted: "The engine restarted, or loaded the model again.",
  evicted: "The engine had dropped it, for room or for age.",
};

/** @type {Page} */
export function cacheMisses(query) {
  const tenant = chosenTenant(query);
  const period = periodOf(query, LAST_DAY);
  const groupBy = query.get("group_by") ?? (isOperator() ? "tenant" : "key");
  const parameters = {
    tenant,
    group_by: groupBy,
    ...pick(query, ["model", ...RARE_FILTERS]),
    limit: MAX_ROWS,
  };
  const report = readReport("performance_cache_misses", parameters, period);
  return [
    heading("Cache misses", [
      "Why prompts were computed again. Causes and losses are inferences. ",
      covered(report?.data ?? null, period),
    ]),
    filters(
      choiceFilter("Group by", "group_by", GROUPINGS, groupBy),
      tenantFilter(tenant, ownTenants()),
      modelFilter(),
      periodFilter(period),
      moreFilters(
        RARE_FILTERS,
        engineFilter(),
        textFilter("Key id", "key_id"),
        textFilter("End user", "end_user"),
        textFilter("Session", "session"),
      ),
    ),
    within(
      period,
      () => report && loaded(report, "The cache misses", (found) => ranking(found, tenant)),
    ),
  ];
}

/** @type {(report: MissReport, tenant: string | null) => Child} */
function ranking({ data, group_by: groupBy, truncated }, tenant) {
  if (data.length === 0)
    return empty("Nothing to rank", "No request of this period has a prompt that could be cached.");
  const { rows, links } = localPage(data);
  const meaning = (/** @type {MissRow} */ { cause, reason }) =>
    reason ? `${capitalised(spaced(reason))}.` : MEANINGS[cause];
  const grid = table(rows, [
    groupColumn(groupBy, tenant),
    ["Cause", (row) => remarked(capitalised(spaced(row.cause)), meaning(row)), "prose"],
    ["Requests", (row) => count(row.requests), "number"],
    ["Tokens lost", (row) => count(row.lost_tokens), "number"],
    ["Time lost", (row) => duration(row.lost_ms), "number"],
    [
      "Money lost",
      (row) =>
        remarked(
          amount(row.lost_cost),
          Number(row.lost_cost_per_day) > 0 && [amount(row.lost_cost_per_day), " a day"],
        ),
      "number",
    ],
    ["Example", (row) => requestLink(row.example, "Explain one")],
  ]);
  return card(
    "Causes",
    "The greatest loss first",
    grid,
    links,
    truncated && note("Those that lost the least are left out."),
  );
}
