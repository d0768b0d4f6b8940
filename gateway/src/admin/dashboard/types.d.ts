// What the dashboard reads of the admin API. Only the type checker sees this file.

type Figure = number | null;
type Child = Node | string | null | undefined | false | Child[];
type Attributes = Record<string, string | number | boolean | null | undefined | EventListener>;
type Query = Record<string, string | number | null | undefined>;
type Page = (query: URLSearchParams) => Promise<Child>;
type Fact = [label: string, value: Child, note?: Child];

interface List<T> {
  data: T[];
  next: string | null;
}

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
}

interface Traffic {
  step_seconds: number;
  truncated: boolean;
  total: Point;
  data: Point[];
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
}

type Method = "timings" | "usage_wall";

interface Benchmark {
  at: string;
  model: string;
  upstream: string;
  method: Method | null;
  tokens: Figure;
  tokens_per_second: Figure;
  ttft_ms: Figure;
  itl_ms: Figure;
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
  positions: Figure[] | null;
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

interface Upstream {
  name: string;
  state: string;
  cause: string | null;
  in_flight: number;
  queued: number;
  concurrency: Figure;
  kind: string | null;
  url: string | null;
  external: boolean;
  models: string[];
  telemetry: Telemetry | null;
}

interface Budget {
  tokens?: Figure;
  cost?: string | null;
  per: "day" | "week" | "month" | "total";
  enforce?: boolean | null;
  warn_at?: Figure;
}

interface BudgetStanding extends Budget {
  spent: number | string;
  held: number | string;
  resets_at: string | null;
}

interface Standing {
  requests_per_minute: { limit: number; remaining: number } | null;
  tokens_per_minute: { limit: number; remaining: number } | null;
  concurrency: { limit: number; running: number } | null;
  budgets: BudgetStanding[];
}

interface Tenant {
  name: string;
  limits: { budgets?: Budget[] };
  timezone: string;
  models: string[] | null;
  allow_external: boolean;
}

interface Key {
  id: string;
  name: string | null;
  limits: { budgets?: Budget[] };
  expires_at: string | null;
  disabled: boolean;
  created_at: string;
  revoked_at: string | null;
  last_used_at: string | null;
  owner: string | null;
}

interface EndUser {
  id: string;
  last_seen_at: string | null;
  disabled: boolean;
  spent: { month: { tokens: number; cost: string } };
}

interface Caller {
  name: string | null;
  role: "admin" | "viewer" | null;
  tenants: Record<string, "tenant_admin" | "member">;
  csrf_token: string | null;
  currency: string;
}

interface SignInOptions {
  single_sign_on: boolean;
  has_session: boolean;
}

interface Usage {
  tenant?: string;
  key_id?: string | null;
  requests: number;
  total_tokens: number;
  cost: string | null;
}

interface Cluster {
  replica: string | null;
  valkey: { up: boolean; cause: string | null } | null;
  replicas: {
    name: string;
    version: string;
    started_at: string;
    seen_at: string;
    up: boolean;
    waiting_receipts: number;
  }[];
}

interface Refusal {
  at: string;
  tenant: string | null;
  status: number;
  code: string;
  message: string | null;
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
  attempts: { upstream: string; reason: string; status: Figure; ms: number; error?: string }[];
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
}
