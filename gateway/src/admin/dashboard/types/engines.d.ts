// Engines, their models and the cluster, as the admin API gives them.

interface Model {
  name: string;
  is_pattern: boolean;
  in_service: boolean;
  served_by_fallback: string | null;
}

interface Upstream {
  name: string;
  state: string;
  cause: string | null;
  in_flight: number;
  queued: number;
  concurrency: Figure;
  kind: string | null;
  url: string | null;
  model_state: string | null;
  external: boolean;
  models: string[];
  telemetry: Telemetry | null;
  since: string;
  last_error: {
    at: string;
    request_id: string;
    code: string;
    status: Figure;
    message: string;
  } | null;
}

interface Telemetry {
  at: string | null;
  error: string | null;
  restarts: Figure;
  running: Figure;
  waiting: Figure;
  slots: Figure;
  context: Figure;
  kv_usage: Figure;
  kv_tokens: Figure;
  kv_bytes: Figure;
  requests: Figure;
  input_tokens: Figure;
  output_tokens: Figure;
  prefix_hit_rate: Figure;
  preemptions: Figure;
  ttft_ms: Histogram | null;
  itl_ms: Histogram | null;
  total_ms: Histogram | null;
  draft: Draft | null;
  comparison: { since: string; unmetered_output_tokens: Figure } | null;
  history: Reading[];
}

interface Histogram {
  mean: Figure;
  p50: Figure;
  p95: Figure;
}

interface Reading {
  at: string;
  running: Figure;
  waiting: Figure;
  kv_usage: Figure;
  output_tokens_per_second: Figure;
}

interface Draft {
  tokens: Figure;
  accepted: Figure;
  acceptance: Figure;
  positions: number[];
  counts_ended_as_rejected: boolean;
}

interface Envelope {
  model: string;
  upstream: string;
  requests: number;
  prefix_reuse: Figure;
  decode: { method: Method; tokens_per_second: Spread }[];
  prefill: { tokens_per_second: Spread; min_tokens: number; max_tokens: number } | null;
  draft_acceptance: Spread | null;
  ttft_ms: Spread | null;
  itl_ms: Spread | null;
  cancelled: number;
  unanswered: number;
  wait_ms: Spread | null;
}

interface Benchmark {
  at: string;
  model: string;
  upstream: string;
  method: Method;
  tokens: Figure;
  tokens_per_second: Figure;
  ttft_ms: Figure;
  itl_ms: Figure;
  in_flight: number;
}

interface Cluster {
  replica: string | null;
  postgres: { up: boolean; cause: string | null } | null;
  valkey: { up: boolean; cause: string | null } | null;
  replicas: {
    name: string;
    version: string;
    started_at: string;
    seen_at: string;
    up: boolean;
    waiting_receipts: number;
    waiting_since: string | null;
  }[];
}

interface Level extends Record<
  "concurrency" | "up_to" | "requests" | "slow" | "failed" | "abandoned" | "refused",
  number
> {
  goodput: Figure;
}

interface Capacity extends Record<
  "goodput" | "holds_at" | "breaks_at" | "headroom" | "concurrency",
  Figure
> {
  model: string;
  upstream: string;
  slo: { ttft_ms: Figure; itl_ms: Figure; target: number } | null;
  requests: number;
  levels: Level[];
  recent_concurrency: number;
  unknown: string | null;
}

interface PerMillion {
  input: string | null;
  output: string | null;
  blended: string;
}

interface CostRow extends Record<
  "requests" | "input_tokens" | "output_tokens" | "seconds",
  number
> {
  kind: "requests" | "idle" | "unknown";
  name: string | null;
  cost: string;
}

interface BreakEven {
  model: string;
  hosted_cost: string;
  traffic_multiple: number;
  requests_per_hour: number;
  share_of_full_use: Figure;
}

interface UpstreamCost {
  upstream: string;
  hourly_cost: string;
  cost: string;
  rows: CostRow[];
  utilization: Figure;
  per_million: PerMillion | null;
  at_full_use: { per_million: PerMillion } | null;
  break_even: BreakEven | null;
  unknown: string[];
}
