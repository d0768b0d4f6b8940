// Single measured requests, and running another.

import { runBenchmark } from "../forms/operating.js";
import { isAdmin } from "../lib/caller.js";
import { METHODS, count, duration, speed, when } from "../lib/format.js";
import { read } from "../lib/resources.js";
import { pager, paging } from "../ui/pager.js";
import { button, card, empty, heading, loaded, name } from "../ui/parts.js";
import { remarked, table } from "../ui/table.js";

/** @type {Page} */
export function benchmarks(query) {
  const list = (/** @type {List<Benchmark>} */ page) => {
    if (page.data.length === 0)
      return empty(
        "No benchmarks yet",
        "One tells what an engine can do now, whatever its traffic has been.",
      );
    const rows = table(page.data, [
      ["Time", (run) => when(run.at)],
      ["Model", (run) => remarked(name(run.model), name(run.upstream))],
      ["Speed", (run) => remarked(speed(run.tokens_per_second), METHODS[run.method]), "number"],
      ["Output", (run) => count(run.tokens), "number"],
      ["First token", (run) => duration(run.ttft_ms), "number"],
      ["Each token", (run) => duration(run.itl_ms), "number"],
      ["Requests beside it", (run) => count(run.in_flight), "number"],
    ]);
    return card("Results", "Newest first", rows, pager(page));
  };
  return [
    heading(
      "Benchmarks",
      "Each is one chat, measured as any request is.",
      isAdmin() && button("Run a benchmark", () => runBenchmark(), "primary"),
    ),
    loaded(read("benchmarks_list", paging(query)), "The benchmarks", list),
  ];
}
