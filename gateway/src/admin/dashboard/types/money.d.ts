// Usage, adjustments, statements, prices and warnings, as the admin API gives them.

type UsageCount =
  | "requests"
  | "ok_requests"
  | "unpriced_requests"
  | "unpriced_usage_requests"
  | "input_tokens"
  | "cached_input_tokens"
  | "cached_unknown_tokens"
  | "output_tokens"
  | "reasoning_tokens"
  | "estimated_input_tokens"
  | "estimated_output_tokens"
  | "adjusted_tokens"
  | "total_tokens";

interface Usage
  extends
    Record<UsageCount, number>,
    Record<"cost" | "adjusted_cost" | "unpriced_usage_cost" | "provider_cost", string | null> {
  quantity?: Figure;
  /** A label for each grouping. */
  [label: string]: any;
}

interface UsageReport extends List<Usage> {
  from: string | null;
  to: string | null;
  silent_replicas: string[];
}

interface Adjustment extends Record<
  "key_id" | "end_user" | "model" | "reference" | "corrects",
  string | null
> {
  id: string;
  created_at: string;
  actor: string;
  at: string;
  tenant: string;
  tokens: number;
  cost: string;
  reason: string;
}

type StatementSummary = Record<
  "month" | "tz" | "from" | "to" | "currency" | "total" | "closed_at" | "actor",
  string
>;

interface StatementRow extends Record<"corrects" | "served_model" | "unit", string | null> {
  quantity: Figure;
  cost: string;
  amount: string;
}

interface Statement extends StatementSummary {
  tenants: {
    tenant: string;
    total: string;
    requests: number;
    unpriced_requests: number;
    rows: StatementRow[];
  }[];
}

interface ModelPrice {
  model: string;
  upstream: string;
  price_source: "config" | "catalog" | null;
  catalog_model: string | null;
  rates: Record<string, string | undefined>;
  context_window: Figure;
}

interface Catalog {
  source: string | null;
  read_at: string | null;
  entries: number;
  skipped: number;
  skipped_entries: Record<string, string>;
  models: ModelPrice[];
}

interface CatalogChanges extends Record<"added" | "removed" | "changed", number> {
  kept: string[];
  models: { model: string; upstream: string; changes: Record<string, unknown> }[];
}

interface Warning extends Partial<Record<"key_id" | "end_user" | "model" | "tag", string | null>> {
  id: string;
  at: string;
  tenant: string;
  budget: Budget;
  share: number;
  spent: number | string;
  resets_at: string | null;
  attempts: number;
  delivered_at: string | null;
}
