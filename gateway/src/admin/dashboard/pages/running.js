// The requests that have not ended.

import { stopRequest } from "../forms/operating.js";
import { administeredTenants, administers, chosenTenant } from "../lib/caller.js";
import { count, duration, when } from "../lib/format.js";
import { read } from "../lib/resources.js";
import { amount } from "../ui/amounts.js";
import { filters, tenantFilter } from "../ui/filters.js";
import { requestLink } from "../ui/links.js";
import { isEmptyList, pager, paging } from "../ui/pager.js";
import { button, card, empty, heading, loaded, name } from "../ui/parts.js";
import { remarked, table } from "../ui/table.js";

/** @type {Page} */
export function running(query) {
  const tenant = chosenTenant(query, administeredTenants());
  const list = (/** @type {List<Running>} */ page) =>
    isEmptyList(page)
      ? empty(
          "Nothing is running",
          "A request is here from when its limits admit it until it ends.",
        )
      : card(
          "Running requests",
          "Oldest first. Tokens and cost are estimates.",
          rows(page.data),
          pager(page),
        );
  return [
    heading("Running", "What is waiting for an engine, or being answered by one."),
    filters(tenantFilter(tenant, administeredTenants())),
    loaded(read("activity_active", { tenant, ...paging(query) }), "The running requests", list),
  ];
}

/** @type {(request: Running) => string} */
function stage({ progress }) {
  if (progress.waits_for_load) return "Loading the model";
  if (progress.sent_ms === null) return "In the queue";
  return progress.ttft_ms === null ? "No output yet" : "Generating";
}

/** @type {(requests: Running[]) => Child} */
function rows(requests) {
  const stop = (/** @type {Running} */ request) =>
    administers(request.tenant) && button("Stop", () => stopRequest(request), "small", request.id);
  return table(
    requests,
    [
      ["Began", (request) => requestLink(request.id, when(request.started_at))],
      [
        "Stage",
        (request) =>
          remarked(
            stage(request),
            request.progress.attempts > 1 && `attempt ${request.progress.attempts}`,
          ),
      ],
      ["Tenant", (request) => remarked(name(request.tenant), name(request.end_user))],
      [
        "Model",
        (request) =>
          remarked(
            name(request.model),
            request.progress.sent_ms !== null && name(request.upstream),
          ),
      ],
      ["Running for", (request) => duration(request.elapsed_ms), "number"],
      ["First token", (request) => duration(request.progress.ttft_ms), "number"],
      [
        "Output",
        (request) => request.output_tokens !== null && `≈ ${count(request.output_tokens)}`,
        "number",
      ],
      ["Cost", (request) => request.cost !== null && ["≈ ", amount(request.cost)], "number"],
      ["Actions", stop, "buttons"],
    ],
    (request) => request.id,
  );
}
