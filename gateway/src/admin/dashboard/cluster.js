// The replicas, and what an outage leaves out of the figures. A single node has neither.

import { count, when } from "./format.js";
import { badge, card, name, notice, table } from "./parts.js";

/** @type {(cluster: Cluster) => Child} */
export function clusterNotices({ valkey, replicas }) {
  const lost = replicas.filter((it) => !it.up).map((it) => [name(it.name), " is lost. "]);
  return [
    valkey?.up === false &&
      notice(
        "bad",
        `Valkey cannot be used: ${valkey.cause}. Limits are not shared, and refusals and load are this replica's alone.`,
      ),
    lost.length > 0 &&
      notice("warn", lost, "A lost replica's last receipts arrive when it starts again."),
  ];
}

/** @type {(cluster: Cluster) => Child} */
export function replicasCard({ replica, replicas }) {
  const rows = table(replicas, [
    ["Replica", (it) => name(it.name)],
    ["State", (it) => badge(it.up ? "up" : "lost")],
    ["Version", (it) => it.version],
    ["Started", (it) => when(it.started_at)],
    ["Last seen", (it) => when(it.seen_at)],
    ["Receipts in its outbox", (it) => count(it.waiting_receipts), "number"],
  ]);
  return replica !== null && card("Replicas", ["This page is served by ", name(replica), "."], rows);
}
