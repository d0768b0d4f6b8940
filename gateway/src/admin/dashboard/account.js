// What a person has for themselves in each of their tenants: budgets, usage and keys.

import { get, identify } from "./api.js";
import { budgets } from "./budgets.js";
import { h, submitted } from "./dom.js";
import { keysCard } from "./keys.js";
import { card, empty, heading, name, select } from "./parts.js";
import { filter } from "./route.js";
import { USAGE_DAYS, recentUsage, tenantPath, usageTiles } from "./tenants.js";

/** @type {Page} */
export async function account(query) {
  const { name: person, role, tenants, currency } = await identify();
  const names = Object.keys(tenants);
  const tenant = names.find((known) => known === query.get("tenant")) ?? names[0];
  if (!person || !tenant) {
    const advice = role
      ? `Your role is ${role}, for all tenants.`
      : "None of your groups has a role.";
    return [heading(name(person), null), empty("No tenant of your own", advice)];
  }
  /** @type {[Standing, Usage[], Usage[]]} */
  const [standing, [used], byKey] = await Promise.all([
    get(`${tenantPath(tenant)}/end-users/${encodeURIComponent(person)}/quota`),
    recentUsage({ tenant, end_user: person }),
    recentUsage({ tenant, end_user: person, group_by: "key" }),
  ]);
  const onchange = (/** @type {Event} */ event) => filter("account", submitted(event));
  const options = names.map((known) => [known]);
  const chooser =
    names.length > 1 && h("form", { onchange }, select("Tenant", "tenant", options, tenant));
  return [
    heading(
      name(person),
      ["Your usage in ", name(tenant), ` in the last ${USAGE_DAYS} days.`],
      chooser,
    ),
    usageTiles(used, currency),
    card("Your budgets", "They count all your keys together.", budgets(standing.budgets, currency)),
    await keysCard(tenant, byKey, currency, person),
  ];
}
