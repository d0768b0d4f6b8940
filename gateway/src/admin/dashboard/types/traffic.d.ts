// Requests, and the reports on them, as the admin API gives them.

type Method = "timings" | "usage_wall";

interface Spread {
  samples: number;
  p5: number;
  p50: number;
  p95: number;
  p99: number;
}

interface Point {
  at: string;
  requests: number;
  errors: number;
  cancelled: number;
  input_tokens: number;
  cached_tokens: Figure;
  output_tokens: number;
  ttft_ms: Spread | null;
  itl_ms: Spread | null;
  refused: number;
  cached_unknown_tokens: number;
  estimated_tokens: number;
  cost: string | null;
  unpriced_requests: number;
  unanswered: number;
  wait_ms: Spread | null;
}

interface Traffic {
  step_seconds: number;
  truncated: boolean;
  total: Point;
  data: Point[];
  from: string;
  to: string;
  refusals: { code: string; status: number; requests: number }[];
}

interface Refusal {
  at: string;
  tenant: string | null;
  status: number;
  code: string;
  message: string | null;
  id: string;
  key_id: string | null;
  end_user: string | null;
  model: string | null;
  route: string | null;
}

interface LongGap {
  start_ms: number;
  ms: number;
}

interface Attempt {
  upstream: string;
  reason: string;
  status: Figure;
  start_ms: Figure;
  queue_ms: Figure;
  load_ms?: number;
  ms: number;
  error?: string;
  long_gaps?: LongGap[];
}

interface Receipt {
  id: string;
  started_at: string;
  trace_id: string | null;
  tenant: string;
  key_id: string;
  end_user: string | null;
  session: string | null;
  tags: Record<string, string>;
  model: string;
  served_model: string;
  service_tier: string | null;
  price_source: "config" | "catalog" | null;
  lines: {
    unit: string;
    quantity: number;
    rate: string | null;
    cost: string;
    unpriced?: boolean;
    model?: string;
  }[];
  provider_cost: string | null;
  upstream: string;
  route: string;
  stream: boolean;
  outcome: string;
  status: Figure;
  error: { code: string; upstream_status: Figure } | null;
  attempts: Attempt[];
  tokens: Record<"input" | "cached_input" | "cache_write" | "output" | "reasoning", Figure> & {
    source: string | null;
  };
  latency: Record<"budget_wait_ms" | "queue_ms" | "ttft_ms" | "total_ms", Figure> & {
    ttft_source: "gateway" | "engine" | null;
    itl_ms: Record<"mean" | "p50" | "p99" | "max", Figure>;
  };
  speed: { method: Method | null; tokens_per_second: Figure };
  engine: Record<"prefill_ms" | "decode_ms" | "itl_ms" | "draft_tokens" | "draft_accepted", Figure>;
  cost: string | null;
  flags: string[];
  cache: { cause: string; lost_ms: Figure; previous: string | null } | null;
  stalls: Record<"ms" | "caused_ms" | "unexplained_ms", Figure> | null;
}

interface Running extends Record<
  "id" | "started_at" | "tenant" | "key_id" | "model" | "upstream" | "route",
  string
> {
  elapsed_ms: number;
  end_user: string | null;
  progress: { attempts: number; sent_ms: Figure; waits_for_load: boolean; ttft_ms: Figure };
  output_tokens: Figure;
  cost: string | null;
}

interface Sentence {
  topic: string;
  text: string;
  inference: boolean;
}

interface Explanation {
  sentences: Sentence[];
  running: Running | null;
  refusal: Refusal | null;
}

interface MissRow extends Record<"reason" | "lost_cost" | "lost_cost_per_day", string | null> {
  name: string;
  cause: string;
  requests: number;
  lost_tokens: Figure;
  lost_ms: Figure;
  example: string;
}

interface MissReport extends PeriodReport<MissRow> {
  group_by: string;
  truncated: boolean;
}

interface StallReport extends Record<
  "timed_requests" | "stalled_requests" | "stalled_ms" | "unexplained_ms",
  number
> {
  from: string;
  to: string;
  stalled: Receipt[];
  causes: Receipt[];
}
