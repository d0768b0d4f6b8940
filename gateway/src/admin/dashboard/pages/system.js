// The gateway itself: its configuration, its cluster, and what it offers to other programs.

import { reload } from "../forms/operating.js";
import { caller, isAdmin } from "../lib/caller.js";
import { h } from "../lib/dom.js";
import { count, percent, when } from "../lib/format.js";
import { read } from "../lib/resources.js";
import { download } from "../ui/download.js";
import { clusterNotices } from "../ui/health.js";
import {
  badge,
  button,
  card,
  code,
  facts,
  heading,
  loaded,
  name,
  note,
  pair,
} from "../ui/parts.js";
import { remarked, table } from "../ui/table.js";

/** @type {Page} */
export function system() {
  const cluster = read("cluster_read");
  const settings = facts([
    ["Base URL", code(caller.base_url)],
    ["Currency", caller.currency],
    ["Budgets warn at", percent(caller.warn_at)],
    ["Runs as", cluster.data && (cluster.data.replica === null ? "A single node" : "A cluster")],
    ["PostgreSQL", cluster.data?.postgres && badge(cluster.data.postgres.up ? "up" : "down")],
    ["Valkey", cluster.data?.valkey && badge(cluster.data.valkey.up ? "up" : "down")],
  ]);
  const files = h(
    "div",
    { class: "actions start" },
    button("Prometheus metrics", () => download("metrics_exposition", {}, "metrics.txt")),
    button("Latest latencies", () => download("metrics_cache", {}, "latencies.json")),
    button("OpenAPI document", () => download("openapi", {}, "openapi.json")),
  );
  return [
    heading(
      "System",
      "Settings are in the configuration file.",
      isAdmin() && button("Reload the configuration", () => reload(cluster.data?.replica)),
    ),
    loaded(cluster, "The cluster", (found) => [clusterNotices(found), replicasCard(found)]),
    pair(
      "system",
      card("This gateway", null, settings),
      card("Downloads", null, note("What other programs read, as it is now."), files),
    ),
  ];
}

/** @type {(cluster: Cluster) => Child} */
function replicasCard({ replica: serving, replicas }) {
  const rows = table(replicas, [
    ["Replica", (replica) => name(replica.name)],
    ["State", (replica) => badge(replica.up ? "up" : "lost")],
    ["Version", (replica) => replica.version],
    ["Started", (replica) => when(replica.started_at)],
    ["Last seen", (replica) => when(replica.seen_at)],
    [
      "Receipts in its outbox",
      (replica) =>
        remarked(
          count(replica.waiting_receipts),
          replica.waiting_since && `since ${when(replica.waiting_since)}`,
        ),
      "number",
    ],
  ]);
  return (
    replicas.length > 0 &&
    card("Replicas", h("span", {}, "This page is served by ", name(serving), "."), rows)
  );
}
