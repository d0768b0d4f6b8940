// What each operation of the admin API answers. Only the type checker sees this file.

interface List<Item> {
  data: Item[];
  next: string | null;
}

interface ListWithStatus<Item> extends List<Item> {
  total: number;
  status?: Record<string, Status>;
}

interface PeriodReport<Row> {
  from: string;
  to: string;
  data: Row[];
}

interface SignInOptions {
  single_sign_on: boolean;
  has_session: boolean;
}

interface Replies {
  tenants_create: Tenant;
  tenants_list: ListWithStatus<Tenant>;
  tenants_read: Tenant;
  tenants_update: Tenant;
  tenants_delete: unknown;
  tenants_status: Status;
  tenants_apply: { differences: Difference[] };
  people_list: ListWithStatus<EndUser>;
  people_read: EndUser;
  people_set: EndUser;
  people_erase: unknown;
  people_status: Status;
  keys_create: NewKey;
  keys_list: ListWithStatus<Key>;
  keys_read: Key;
  keys_update: Key;
  keys_revoke: Key;
  keys_rotate: NewKey;
  keys_models: List<Model>;
  keys_chat: unknown;
  requests_list: List<Receipt> & { total: { count: number; has_more: boolean } };
  requests_read: Receipt;
  requests_explain: Explanation;
  usage_report: UsageReport;
  adjustments_create: Adjustment;
  adjustments_list: List<Adjustment>;
  statements_create: Statement;
  statements_list: List<StatementSummary>;
  statements_read: Statement;
  catalog_read: Catalog;
  catalog_update: CatalogChanges;
  activity_active: List<Running>;
  activity_stop: unknown;
  activity_refusals: List<Refusal>;
  activity_warnings: List<Warning>;
  activity_audit: List<AuditEntry>;
  upstreams_list: List<Upstream>;
  upstreams_models: List<Model>;
  upstreams_drain: Upstream;
  upstreams_resume: Upstream;
  upstreams_reload: { upstreams: number; models: number };
  performance_envelope: { truncated: boolean; data: Envelope[] };
  performance_traffic: Traffic;
  performance_cache_misses: MissReport;
  performance_stalls: StallReport;
  performance_costs: PeriodReport<UpstreamCost>;
  performance_capacity: PeriodReport<Capacity>;
  benchmarks_run: Benchmark;
  benchmarks_list: List<Benchmark>;
  cluster_read: Cluster;
  session_read: Caller;
  session_end: unknown;
  metrics_exposition: unknown;
  metrics_cache: unknown;
  openapi: unknown;
}
