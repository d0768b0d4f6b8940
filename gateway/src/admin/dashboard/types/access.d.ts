// Tenants, keys, end users and their limits, as the admin API gives them.

interface Caller {
  name: string | null;
  role: "admin" | "viewer" | null;
  tenants: Record<string, "tenant_admin" | "member">;
  csrf_token: string | null;
  currency: string;
  warn_at: number;
  base_url: string;
}

interface Budget {
  tokens?: Figure;
  cost?: string | null;
  per: "day" | "week" | "month" | "total";
  count_cached?: boolean;
  enforce?: boolean;
  warn_at?: number;
}

interface Limits {
  requests_per_minute?: number;
  tokens_per_minute?: number;
  concurrency?: number;
  budgets?: Budget[];
  per_end_user?: Limits;
  per_model?: Record<string, Limits>;
  per_tag?: Record<string, Limits>;
}

interface BudgetStanding extends Budget {
  spent: number | string;
  held: number | string;
  remaining: number | string;
  is_refusing?: boolean;
  resets_at: string | null;
}

interface Standing {
  requests_per_minute: { limit: number; remaining: number } | null;
  tokens_per_minute: { limit: number; remaining: number } | null;
  concurrency: { limit: number; running: number } | null;
  budgets: BudgetStanding[];
  per_end_user?: Standing;
  per_model?: Record<string, Standing>;
  per_tag?: Record<string, Standing>;
}

interface MonthUsage extends Record<
  "requests" | "unpriced_requests" | "total_tokens" | "estimated_tokens",
  number
> {
  from: string;
  cost: string | null;
}

interface Status {
  quota: Standing | null;
  month: MonthUsage | null;
  budget_refusal: Refusal | null;
}

interface Tenant {
  name: string;
  limits: Limits;
  timezone: string;
  models: string[] | null;
  weight: number;
  allow_external: boolean;
  metadata: Record<string, unknown>;
  created_at: string;
}

interface Key extends Record<
  "expires_at" | "revoked_at" | "last_used_at" | "rotated_at",
  string | null
> {
  id: string;
  tenant: string;
  name: string | null;
  limits: Limits;
  models: string[] | null;
  disabled: boolean;
  priority: "interactive" | "batch";
  owner: string | null;
  metadata: Record<string, unknown>;
  created_at: string;
}

interface NewKey extends Key {
  key: string | null;
}

interface Amounts {
  tokens: number;
  cost: string;
}

interface EndUser {
  id: string;
  last_seen_at: string | null;
  limits: Limits | null;
  disabled: boolean;
  spent: Record<"day" | "week" | "month" | "total", Amounts>;
}

interface Difference {
  action: "create" | "update" | "delete";
  kind: string;
  tenant: string;
  name: string | null;
  key_id: string | null;
  changes: Record<string, unknown>;
}

interface AuditEntry {
  id: number;
  at: string;
  actor: string;
  verified: boolean;
  action: string;
  target: string;
  details: Record<string, unknown> | null;
}
