// Traffic, errors, cost and latency over time, and what needs attention.

import { administeredTenants, caller, chosenTenant, isAdmin, isOperator } from "../lib/caller.js";
import {
  clock,
  clockWithSeconds,
  compact,
  count,
  counted,
  dayAndClock,
  dayAndMonth,
  duration,
  percent,
  plainMoney,
} from "../lib/format.js";
import { periodOf } from "../lib/period.js";
import { read } from "../lib/resources.js";
import { href } from "../lib/route.js";
import { cachedRemark, cost, estimatedRemark, unpricedRemark } from "../ui/amounts.js";
import { bars, chartCard, lines } from "../ui/charts.js";
import {
  covered,
  filters,
  modelFilter,
  periodFilter,
  tenantFilter,
  within,
} from "../ui/filters.js";
import { ifAnswered, serviceNotices } from "../ui/health.js";
import {
  blank,
  card,
  code,
  empty,
  heading,
  joined,
  link,
  linkButton,
  loaded,
  name,
  notice,
  pair,
  tiles,
} from "../ui/parts.js";
import { table } from "../ui/table.js";
import { firstToken, firstTokenText, unansweredRemark } from "../ui/waits.js";

/** @import { Series } from "../ui/charts.js" */

const USUAL_MINUTES = "60";
const MAX_MINUTES_OF_THE_API = 10_080;
const DAY_SECONDS = 86_400;

/** @type {Page} */
export function overview(query) {
  const tenant = chosenTenant(query, administeredTenants());
  const period = periodOf(query, USUAL_MINUTES);
  const scope = { tenant, model: query.get("model") };
  const traffic = period.problem ? null : readTraffic(scope, period);
  // The answer's own ends, so that the list has exactly the receipts that are counted here.
  const view = {
    ...scope,
    tz: query.get("tz"),
    from: traffic?.data?.from,
    to: period.range()[1] && traffic?.data?.to,
  };
  return [
    heading(
      "Overview",
      covered(traffic?.data ?? null, period),
      linkButton("These requests", href("requests", view)),
    ),
    filters(tenantFilter(tenant, administeredTenants()), modelFilter(), periodFilter(period)),
    serviceNotices(),
    ifAnswered(read("activity_warnings", { tenant, limit: 100 }), "Budget warnings", ({ data }) =>
      warningsNotice(data, tenant),
    ),
    within(
      period,
      () => traffic && loaded(traffic, "The traffic", (found) => report(found, tenant)),
    ),
  ];
}

/** @type {(scope: Query, period: Period) => Resource<Traffic>} */
function readTraffic(scope, period) {
  const minutes = Number(period.choice);
  if (minutes <= MAX_MINUTES_OF_THE_API) return read("performance_traffic", { ...scope, minutes });
  // With no `from`, the API would take the last hour.
  const start = period.range()[0] === null ? { from: "2000-01-01" } : {};
  const parameters = () => ({ ...period.parameters(), ...start });
  return read(
    "performance_traffic",
    { ...scope, tz: period.zone },
    { period: { ...period, parameters } },
  );
}

/** @type {(warnings: Warning[], tenant: string | null) => Child} */
function warningsNotice(warnings, tenant) {
  const [latest, ...others] = warnings.filter(({ at, resets_at: end }) =>
    end ? Date.parse(end) > Date.now() : Date.parse(at) > Date.now() - DAY_SECONDS * 1000,
  );
  if (!latest) return null;
  const words = ["A budget of ", name(latest.tenant), ` has reached ${percent(latest.share)}`];
  const more = others.length > 0 && `, after ${counted(others.length, "other warning")}`;
  return notice(
    "warn",
    words,
    more,
    ". ",
    link(href("warnings", { tenant }), "See budget warnings"),
  );
}

/** @type {(traffic: Traffic, tenant: string | null) => Child} */
function report(traffic, tenant) {
  const { total, truncated, refusals } = traffic;
  const partial =
    truncated &&
    notice(
      "warn",
      "These figures begin later than the period. Receipts from before the last upgrade are still being added up, or had been deleted by then.",
    );
  if (total.requests + total.refused === 0) {
    const advice = "Requests appear here when they end or are refused.";
    const running = linkButton("What is running", href("running", { tenant }));
    return [
      partial,
      empty(
        "No requests in this period",
        advice,
        running,
        isAdmin() && linkButton("Get started", href("start")),
      ),
    ];
  }
  return [
    partial,
    totals(total),
    charts(traffic),
    refusals.length > 0 && refusalsCard(refusals, tenant),
  ];
}

/** @type {(total: Point) => Child} */
function totals(total) {
  const { requests, refused, errors, cancelled, itl_ms: itl } = total;
  const [all, succeeded] = [requests + refused, requests - errors - cancelled];
  const isEstimated = total.estimated_tokens > 0;
  const tail = firstTokenText(total, "p95");
  return tiles([
    ["Requests", count(all), `${count(succeeded)} succeeded · ${count(cancelled)} cancelled`],
    [
      "Error rate",
      percent((errors + refused) / all),
      `${count(errors)} failed · ${count(refused)} refused`,
    ],
    [
      "Time to first token",
      firstTokenText(total, "p50"),
      joined([tail && `median · p95 ${tail}`, unansweredRemark(total)]),
    ],
    [
      "Inter-token latency",
      duration(itl?.p50),
      itl && `median · p95 ${duration(itl.p95)}, of each request's mean`,
    ],
    [
      "Input tokens",
      count(total.input_tokens),
      cachedRemark(total.input_tokens, total.cached_tokens, total.cached_unknown_tokens),
    ],
    ["Output tokens", count(total.output_tokens)],
    [
      "All tokens",
      [isEstimated && "≈ ", count(total.input_tokens + total.output_tokens)],
      estimatedRemark(total.estimated_tokens) || "None is an estimate",
    ],
    ["Cost", cost(total, isEstimated), unpricedRemark(total) || "Without adjustments"],
  ]);
}

/** @type {(seconds: number) => string} */
function stepInWords(seconds) {
  /** @type {[number, string][]} */
  const units = [
    [DAY_SECONDS, "day"],
    [3600, "hour"],
    [60, "minute"],
    [1, "second"],
  ];
  const [size, unit] = units.find(([length]) => seconds % length === 0) ?? units[3];
  return seconds === size ? unit : counted(seconds / size, unit);
}

/** @type {(traffic: Traffic) => Child} */
function charts({ data, total, step_seconds: seconds }) {
  const isLong = seconds * data.length > DAY_SECONDS;
  const label =
    seconds >= DAY_SECONDS
      ? dayAndMonth
      : isLong
        ? dayAndClock
        : seconds % 60
          ? clockWithSeconds
          : clock;
  const labels = data.map(({ at }) => label(at));
  const step = stepInWords(seconds);
  /** @type {(label: string, tone: string, figure: (point: Point) => Figure | undefined) => Series} */
  const series = (label, tone, figure) => ({
    label,
    tone,
    values: data.map((point) => figure(point) ?? null),
  });
  /** @type {(title: string, figure: (point: Point, quantile: "p50" | "p95") => Figure | undefined) => Child} */
  const latency = (title, figure) => {
    const both = [
      series("Median", "first", (point) => figure(point, "p50")),
      series("p95", "second", (point) => figure(point, "p95")),
    ];
    if (both[0].values.every((value) => value === null))
      return card(title, null, blank("No request in this period was timed."));
    return chartCard(lines, { title, labels, series: both, format: duration });
  };
  const outcomes = [
    series("Succeeded", "first", (point) => point.requests - point.errors - point.cancelled),
    series("Cancelled", "idle", (point) => point.cancelled),
    series("Refused", "warn", (point) => point.refused),
    series("Failed", "bad", (point) => point.errors),
  ];
  const tokens = [
    series("Input", "second", (point) => point.input_tokens),
    series("Output", "first", (point) => point.output_tokens),
  ];
  const counts = { labels, format: count, scaleFormat: compact };
  const costs = [
    series("Cost", "first", (point) => (point.cost === null ? null : Number(point.cost))),
  ];
  return pair(
    "charts",
    chartCard(bars, { title: `Requests per ${step}`, series: outcomes, ...counts }),
    chartCard(bars, { title: `Tokens per ${step}`, series: tokens, ...counts }),
    latency(
      total.unanswered > 0 ? "Time to first token, at least" : "Time to first token",
      (point, quantile) => firstToken(point, quantile)?.ms,
    ),
    latency("Inter-token latency", (point, quantile) => point.itl_ms?.[quantile]),
    Number(total.cost) > 0 &&
      chartCard(bars, {
        title: `Cost per ${step}, ${caller.currency}`,
        labels,
        series: costs,
        format: plainMoney,
      }),
  );
}

/** @type {(refusals: Traffic["refusals"], tenant: string | null) => Child} */
function refusalsCard(refusals, tenant) {
  const rows = table(refusals, [
    ["Why", (row) => link(href("refusals", { tenant, code: row.code }), code(row.code))],
    ["Status", (row) => String(row.status), "number"],
    ["Requests", (row) => count(row.requests), "number"],
  ]);
  const scope = isOperator() && !tenant ? "Those with no valid key are among them." : null;
  return card("Refused in this period", scope, rows);
}
