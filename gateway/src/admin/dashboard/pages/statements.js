// Closed months, and what each tenant owes for them.

import { closeMonth } from "../forms/billing.js";
import { isAdmin } from "../lib/caller.js";
import {
  count,
  counted,
  dateAndClock,
  exactMoney,
  quantity,
  showTimesIn,
  spaced,
  when,
} from "../lib/format.js";
import { lastList, noteList } from "../lib/places.js";
import { SETTLED_INTERVAL_MS, read } from "../lib/resources.js";
import { href } from "../lib/route.js";
import { download } from "../ui/download.js";
import { filters, searchFilter } from "../ui/filters.js";
import { localPage, pager, paging } from "../ui/pager.js";
import {
  back,
  blank,
  button,
  card,
  empty,
  heading,
  link,
  loaded,
  name,
  notice,
  tiles,
} from "../ui/parts.js";
import { remarked, table } from "../ui/table.js";

/** @type {Page} */
export function statements(query) {
  const id = query.get("id");
  if (id) return statement(id, query.get("tenant"), query.get("search"));
  noteList("statements");
  const page = read("statements_list", paging(query));
  const close =
    isAdmin() && button("Close a month", () => closeMonth(page.data?.data[0]?.tz), "primary");
  const list = (/** @type {List<StatementSummary>} */ found) => {
    if (found.data.length === 0)
      return empty("No month is closed", "The usage page has the figures of any period meanwhile.");
    const rows = table(found.data, [
      ["Month", (row) => link(href("statements", { id: row.month }), row.month)],
      ["Time zone", (row) => row.tz],
      ["Closed", (row) => remarked(when(row.closed_at), name(row.actor))],
      ["Total", (row) => exactMoney(row.total, row.currency), "number"],
    ]);
    return card("Closed months", null, rows, pager(found));
  };
  return [
    heading("Statements", "Closing a month freezes each tenant's totals.", close),
    loaded(page, "The statements", list),
  ];
}

/** @type {(id: string, tenant: string | null, search: string | null) => Child} */
function statement(id, tenant, search) {
  const found = read("statements_read", { id, tenant }, { intervalMs: SETTLED_INTERVAL_MS });
  if (found.data) showTimesIn(found.data.tz);
  const period =
    found.data &&
    `From ${dateAndClock(found.data.from)} until ${dateAndClock(found.data.to)}, ${found.data.tz}.`;
  const save = () =>
    download(
      "statements_read",
      { id, tenant, format: "csv" },
      `statement-${found.data?.month}.csv`,
    );
  return [
    tenant
      ? back("All tenants", href("statements", { id }))
      : back("Statements", lastList("statements")),
    heading(
      [`Statement of ${found.data?.month ?? id}`, name(tenant)],
      period,
      found.data && button("Download CSV", save),
    ),
    loaded(found, "The statement", (whole) => [
      summary(whole),
      tenant ? lines(whole) : byTenant(whole, search),
    ]),
  ];
}

/** @type {(statement: Statement) => Child} */
function summary({ total, currency, tenants }) {
  const sum = (/** @type {"requests" | "unpriced_requests"} */ figure) =>
    tenants.reduce((all, each) => all + each[figure], 0);
  return [
    sum("unpriced_requests") > 0 &&
      notice(
        "warn",
        `${counted(sum("unpriced_requests"), "request")} had no price, and added nothing to the total.`,
      ),
    tiles([
      ["Total", exactMoney(total, currency)],
      ["Requests", count(sum("requests"))],
      ["Tenants", count(tenants.length)],
    ]),
  ];
}

/** @type {(statement: Statement, search: string | null) => Child} */
function byTenant({ month, currency, tenants }, search) {
  const wanted = tenants.filter(({ tenant }) =>
    tenant.toLowerCase().includes(search?.toLowerCase() ?? ""),
  );
  const { rows, links } = localPage(wanted.toSorted((a, b) => Number(b.total) - Number(a.total)));
  const grid = table(rows, [
    ["Tenant", ({ tenant }) => link(href("statements", { id: month, tenant }), name(tenant))],
    [
      "Requests",
      (row) =>
        remarked(
          count(row.requests),
          row.unpriced_requests > 0 && `${count(row.unpriced_requests)} unpriced`,
        ),
      "number",
    ],
    ["Total", (row) => exactMoney(row.total, currency), "number"],
  ]);
  return [
    filters(searchFilter("Search", "A tenant's name")),
    card(
      "By tenant",
      "The largest first",
      rows.length > 0 ? [grid, links] : blank("No tenant is in it."),
    ),
  ];
}

/** @type {(statement: Statement) => Child} */
function lines({ currency, tenants }) {
  const { rows, links } = localPage(tenants.flatMap((tenant) => tenant.rows));
  const grid = table(rows, [
    ["Model", (row) => name(row.served_model)],
    ["Unit", (row) => (row.unit ? spaced(row.unit) : "adjustment")],
    ["Late from", (row) => row.corrects],
    ["Quantity", (row) => quantity(row.quantity), "number"],
    ["Exact cost", (row) => exactMoney(row.cost, currency), "number"],
    ["Amount", (row) => exactMoney(row.amount, currency), "number"],
  ]);
  return card(
    "Lines",
    "The amounts add up to the total.",
    rows.length > 0 ? [grid, links] : blank("It has none."),
  );
}
