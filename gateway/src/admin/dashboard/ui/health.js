// Notices of what is not working: models with nothing in service, engines, and a cluster's stores.

import { isOperator } from "../lib/caller.js";
import { spaced, when } from "../lib/format.js";
import { read } from "../lib/resources.js";
import { href } from "../lib/route.js";
import { joined, link, loaded, name, notice } from "./parts.js";

const MAX_NAMED = 5;

/** @type {(names: string[]) => Child} */
function some(names) {
  const more = names.length - MAX_NAMED;
  return [joined(names.slice(0, MAX_NAMED).map(name), ", "), more > 0 && ` and ${more} more`];
}

/**
 * Nothing is shown while a check is on its first way, since most of the time it has nothing to say.
 * @template Data
 * @param {Resource<Data>} resource
 * @param {string} subject
 * @param {(data: Data) => Child} draw
 */
export const ifAnswered = (resource, subject, draw) =>
  (resource.data || resource.error) && loaded(resource, subject, draw);

/** @type {(models: Model[]) => Child} */
export function modelNotices(models) {
  const unserved = models.filter((model) => !model.in_service);
  const stranded = unserved.filter((model) => !model.served_by_fallback).map((model) => model.name);
  const onFallback = unserved
    .filter((model) => model.served_by_fallback)
    .map((model) => model.name);
  return [
    stranded.length > 0 &&
      notice("bad", "No engine is in service for ", some(stranded), ", so requests are refused."),
    onFallback.length > 0 &&
      notice("warn", "No engine is in service for ", some(onFallback), ", so a fallback answers."),
  ];
}

/** @type {() => Child} */
export function serviceNotices() {
  const models = ifAnswered(read("upstreams_models"), "The state of the models", ({ data }) =>
    modelNotices(data),
  );
  if (!isOperator()) return models;
  return [
    ifAnswered(read("cluster_read"), "The state of the cluster", clusterNotices),
    models,
    ifAnswered(read("upstreams_list", { limit: 1000 }), "The state of the engines", ({ data }) =>
      engineNotices(data),
    ),
  ];
}

/** @type {(upstreams: Upstream[]) => Child} */
function engineNotices(upstreams) {
  const ill = upstreams.filter(({ state }) => state !== "up" && state !== "drained");
  const state = (/** @type {Upstream} */ engine) => [
    name(engine.name),
    ` has been ${spaced(engine.state)} since ${when(engine.since)}. `,
  ];
  const more = ill.length > MAX_NAMED && `So have ${ill.length - MAX_NAMED} more. `;
  return (
    ill.length > 0 &&
    notice("warn", ill.slice(0, MAX_NAMED).map(state), more, link(href("engines"), "See engines"))
  );
}

/** @type {(cluster: Cluster) => Child} */
export function clusterNotices({ postgres, valkey, replicas }) {
  const lost = replicas.filter((replica) => !replica.up).map((replica) => replica.name);
  return [
    postgres?.up === false &&
      notice(
        "bad",
        `PostgreSQL cannot be used: ${postgres.cause}. Requests are served, but nothing can be changed or reported until it is back.`,
      ),
    valkey?.up === false &&
      notice(
        "bad",
        `Valkey cannot be used: ${valkey.cause}. Limits are not shared, and running requests, refusals and load are this replica's alone.`,
      ),
    lost.length > 0 &&
      notice(
        "warn",
        "Lost: ",
        some(lost),
        ". A lost replica's last receipts arrive when it starts again.",
      ),
  ];
}
