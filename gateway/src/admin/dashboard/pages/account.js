// What a person has for themselves in a tenant: spend, what is left, keys, and how to connect.

import { createKey } from "../forms/keys.js";
import { caller, ownTenants } from "../lib/caller.js";
import { count } from "../lib/format.js";
import { read } from "../lib/resources.js";
import { href } from "../lib/route.js";
import { choiceFilter, filters } from "../ui/filters.js";
import { modelNotices } from "../ui/health.js";
import { keysTable } from "../ui/keys.js";
import { limitsInFull, refusalNotice } from "../ui/limits.js";
import { SHORT_PAGE_SIZE, pager, paging } from "../ui/pager.js";
import { blank, button, card, heading, loaded, name, note, notice, related } from "../ui/parts.js";
import { snippet } from "../ui/snippets.js";
import { SPENT_NOTE, spentTiles } from "../ui/spending.js";

/** @type {Page} */
export function account(query) {
  const tenant = ownTenants().find((known) => known === query.get("tenant")) ?? ownTenants()[0];
  const id = caller.name;
  const person = read("people_read", { name: tenant, id });
  const status = read("people_status", { name: tenant, id });
  const models = read("upstreams_models");
  const keys = read("keys_list", {
    tenant,
    owner: id,
    order: "newest",
    with_status: "true",
    ...paging(query, SHORT_PAGE_SIZE),
  });
  const scope = { tenant, end_user: id };
  const list = (/** @type {ListWithStatus<Key>} */ found) =>
    found.total === 0
      ? blank("You have no key yet. A client needs one to call the gateway.")
      : [keysTable(found, ["tenant", "owner"]), pager(found, count(found.total))];
  const limits = (/** @type {Status} */ standing) => [
    limitsInFull(null, standing),
    note("The tenant's own limits apply as well."),
  ];
  return [
    heading(name(id), ["Your keys and your usage in ", name(tenant), "."]),
    ownTenants().length > 1 &&
      filters(
        choiceFilter(
          "Tenant",
          "tenant",
          ownTenants().map((known) => [known]),
          tenant,
        ),
      ),
    related(["Your requests", href("requests", scope)], ["Your usage", href("usage", scope)]),
    person.data?.disabled &&
      notice("bad", "You are disabled in this tenant, so your requests are refused."),
    refusalNotice(status.data),
    modelNotices(models.data?.data ?? []),
    // Nothing is known of someone until they have a key or a request.
    person.error?.status !== 404 &&
      loaded(person, "What you have spent", (known) => [spentTiles(known), note(SPENT_NOTE)]),
    card("What is left", "Of all your keys together", loaded(status, "Your limits", limits)),
    card(
      "Keys",
      button("New key", () => createKey(tenant, { isOwn: true }), "primary"),
      loaded(keys, "Your keys", list),
    ),
    card(
      "Connect a client",
      null,
      loaded(models, "The models", ({ data }) => snippet(data)),
    ),
  ];
}
