// Every page, in the order of the navigation, and who is offered it.

import { administeredTenants, isAdmin, isOperator, ownTenants } from "../lib/caller.js";
import { account } from "./account.js";
import { adjustments } from "./adjustments.js";
import { audit } from "./audit.js";
import { benchmarks } from "./benchmarks.js";
import { cacheMisses } from "./cache-misses.js";
import { capacity } from "./capacity.js";
import { endUsers } from "./end-users.js";
import { engineCosts } from "./engine-costs.js";
import { engines } from "./engines.js";
import { keys } from "./keys.js";
import { overview } from "./overview.js";
import { forgetChat, playground } from "./playground.js";
import { prices } from "./prices.js";
import { refusals } from "./refusals.js";
import { requests } from "./requests.js";
import { running } from "./running.js";
import { stalls } from "./stalls.js";
import { start } from "./start.js";
import { statements } from "./statements.js";
import { system } from "./system.js";
import { tenants } from "./tenants.js";
import { usage } from "./usage.js";
import { warnings } from "./warnings.js";

const hasOwnTenant = () => ownTenants().length > 0;
const hasAnyRole = () => isOperator() || hasOwnTenant();
const seesATenant = () => isOperator() || administeredTenants().length > 0;
const mayUseAKey = () => isAdmin() || hasOwnTenant();

/** @type {Record<string, [name: string, title: string, draw: Page, isOffered: () => boolean, forget?: () => void][]>} */
const GROUPS = {
  Traffic: [
    ["overview", "Overview", overview, seesATenant],
    ["requests", "Requests", requests, hasAnyRole],
    ["running", "Running", running, seesATenant],
    ["refusals", "Refusals", refusals, seesATenant],
    ["cache-misses", "Cache misses", cacheMisses, hasAnyRole],
    ["stalls", "Stalls", stalls, hasAnyRole],
  ],
  Access: [
    ["tenants", "Tenants", tenants, seesATenant],
    ["keys", "Keys", keys, hasAnyRole],
    ["end-users", "End users", endUsers, seesATenant],
    ["audit", "Audit trail", audit, isOperator],
  ],
  Money: [
    ["usage", "Usage", usage, hasAnyRole],
    ["warnings", "Budget warnings", warnings, seesATenant],
    ["adjustments", "Adjustments", adjustments, seesATenant],
    ["statements", "Statements", statements, isOperator],
    ["prices", "Prices", prices, isOperator],
  ],
  Serving: [
    ["engines", "Engines", engines, isOperator],
    ["capacity", "Capacity", capacity, isOperator],
    ["engine-costs", "Engine costs", engineCosts, isOperator],
    ["benchmarks", "Benchmarks", benchmarks, isOperator],
    ["system", "System", system, isOperator],
  ],
  You: [
    ["account", "Account", account, hasOwnTenant],
    ["playground", "Playground", playground, mayUseAKey, forgetChat],
    ["start", "Get started", start, isAdmin],
  ],
};

/** @type {PageEntry[]} */
export const PAGES = Object.entries(GROUPS).flatMap(([group, pages]) =>
  pages.map(([name, title, draw, isOffered, forget]) => ({
    group,
    name,
    title,
    draw,
    isOffered,
    forget,
  })),
);
