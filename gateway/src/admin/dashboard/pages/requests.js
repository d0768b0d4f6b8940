// The list of receipts, and its filters.

import { chosenTenant, isOperator, ownTenants, seesAllOf } from "../lib/caller.js";
import { h, submitted } from "../lib/dom.js";
import { count } from "../lib/format.js";
import { periodOf } from "../lib/period.js";
import { noteList } from "../lib/places.js";
import { read } from "../lib/resources.js";
import { href, pick } from "../lib/route.js";
import {
  choiceFilter,
  clearFilters,
  engineFilter,
  filters,
  modelFilter,
  moreFilters,
  periodFilter,
  tenantFilter,
  textFilter,
  within,
} from "../ui/filters.js";
import { isEmptyList, pager, paging } from "../ui/pager.js";
import { card, empty, heading, linkButton, loaded } from "../ui/parts.js";
import { receiptsTable } from "../ui/receipts.js";
import { request } from "./request.js";

const RARE_FILTERS = ["upstream", "end_user", "key_id", "session", "error_code", "min_ttft_ms"];
const OUTCOMES = [["", "Any"], ["ok"], ["cancelled"], ["failed"], ["rejected"], ["interrupted"]];

/** @type {Page} */
export function requests(query) {
  const id = query.get("id");
  if (id) return request(id);
  noteList("requests");
  const tenant = chosenTenant(query);
  const period = periodOf(query, "all");
  const parameters = {
    tenant,
    ...pick(query, ["model", "outcome", ...RARE_FILTERS]),
    ...paging(query),
    with_total: "true",
  };
  const seesOthers = tenant === null || seesAllOf(tenant);
  const list = (/** @type {Replies["requests_list"]} */ page) => {
    if (isEmptyList(page)) return nothing(query.size > 0, seesOthers, tenant);
    const total = `${page.total.has_more ? "more than " : ""}${count(page.total.count)}`;
    return card("Receipts", "Newest first", receiptsTable(page.data), pager(page, total));
  };
  return [
    heading("Requests", "Open one to see where its time and money went.", finder(), clearFilters()),
    filters(
      tenantFilter(tenant, ownTenants()),
      modelFilter(),
      choiceFilter("Outcome", "outcome", OUTCOMES),
      periodFilter(period, { hasAllTime: true }),
      moreFilters(
        RARE_FILTERS,
        (isOperator() || query.has("upstream")) && engineFilter(),
        seesOthers && textFilter("End user", "end_user"),
        textFilter("Key id", "key_id"),
        textFilter("Session", "session"),
        textFilter("Error code", "error_code"),
        textFilter("First token after, ms", "min_ttft_ms", { type: "number", min: 0, step: "any" }),
      ),
    ),
    within(period, () =>
      loaded(read("requests_list", parameters, { period }), "The receipts", list),
    ),
  ];
}

/** @type {(isFiltered: boolean, seesOthers: boolean, tenant: string | null) => Child} */
function nothing(isFiltered, seesOthers, tenant) {
  const elsewhere = seesOthers && [
    linkButton("What is running", href("running", { tenant })),
    linkButton("What was refused", href("refusals", { tenant })),
  ];
  const advice = "A request gets its receipt when it ends. One that is refused gets none.";
  return empty(isFiltered ? "No receipt matches" : "No receipts yet", advice, elsewhere);
}

/** @type {() => Child} */
function finder() {
  const onsubmit = (/** @type {Event} */ event) => {
    location.assign(href("requests", { id: submitted(event).id.trim() }));
  };
  const box = { name: "id", "aria-label": "Request id", placeholder: "Open a request by its id" };
  return h("form", { class: "finder", onsubmit }, h("input", { ...box, autocomplete: "off" }));
}
