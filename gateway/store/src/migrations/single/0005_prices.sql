-- Every new column has a default, since a process of the format before may still be writing during an upgrade.

ALTER TABLE receipts ADD COLUMN service_tier TEXT;
ALTER TABLE receipts ADD COLUMN price_source TEXT;
-- A JSON array. NULL marks a receipt of an earlier format, whose lines follow from its price and its tokens.
ALTER TABLE receipts ADD COLUMN lines TEXT;
ALTER TABLE receipts ADD COLUMN provider_cost INTEGER;

ALTER TABLE usage ADD COLUMN unpriced_usage_requests INTEGER NOT NULL DEFAULT 0;
ALTER TABLE usage ADD COLUMN unpriced_usage_cost INTEGER NOT NULL DEFAULT 0;
ALTER TABLE usage ADD COLUMN provider_cost INTEGER NOT NULL DEFAULT 0;
-- Numbers with commas between: for each unit, its quantity in thousandths, its cost, and its unpriced cost.
ALTER TABLE usage ADD COLUMN units TEXT NOT NULL DEFAULT '';

-- The part of `usage` that another model served than the one asked for. It is small, so `usage` keeps its key.
CREATE TABLE usage_fallbacks (
    detail                  INTEGER NOT NULL,
    span                    INTEGER NOT NULL,
    start                   INTEGER NOT NULL,
    tenant                  TEXT NOT NULL,
    key_id                  TEXT NOT NULL,
    end_user                TEXT NOT NULL,
    tags                    TEXT NOT NULL,
    model                   TEXT NOT NULL,
    upstream                TEXT NOT NULL,
    served_model            TEXT NOT NULL,
    requests                INTEGER NOT NULL,
    ok_requests             INTEGER NOT NULL,
    unpriced_requests       INTEGER NOT NULL,
    input_tokens            INTEGER NOT NULL,
    cached_input_tokens     INTEGER NOT NULL,
    cache_write_tokens      INTEGER NOT NULL,
    cached_unknown_tokens   INTEGER NOT NULL,
    output_tokens           INTEGER NOT NULL,
    reasoning_tokens        INTEGER NOT NULL,
    estimated_input_tokens  INTEGER NOT NULL,
    estimated_output_tokens INTEGER NOT NULL,
    adjusted_tokens         INTEGER NOT NULL,
    cost                    INTEGER NOT NULL,
    adjusted_cost           INTEGER NOT NULL,
    unpriced_usage_requests INTEGER NOT NULL,
    unpriced_usage_cost     INTEGER NOT NULL,
    provider_cost           INTEGER NOT NULL,
    units                   TEXT NOT NULL,
    PRIMARY KEY (detail, span, start, tenant, key_id, end_user, tags, model, upstream, served_model)
) STRICT, WITHOUT ROWID;

-- The receipts that are there already are added to `units` and `usage_fallbacks` while the gateway serves.
INSERT INTO facts SELECT 'backfill', json_object(
    'done', 0, 'needed', (SELECT coalesce(max(seq), 0) FROM receipts), 'migrated_at', unixepoch() * 1000000
) WHERE EXISTS (SELECT 1 FROM tenants) OR EXISTS (SELECT 1 FROM receipts);

-- The price that each model last had on each upstream, so that a change can be entered in the audit trail.
CREATE TABLE prices (
    model    TEXT NOT NULL,
    upstream TEXT NOT NULL,
    rates    TEXT NOT NULL, -- a JSON object
    PRIMARY KEY (model, upstream)
) STRICT;

CREATE TABLE statements (
    seq             INTEGER PRIMARY KEY AUTOINCREMENT,
    id              TEXT NOT NULL UNIQUE,
    month           TEXT NOT NULL UNIQUE,
    starts_at       INTEGER NOT NULL,
    ends_at         INTEGER NOT NULL,
    last_adjustment INTEGER NOT NULL, -- the `seq` of the last adjustment that was made before it
    summary         TEXT NOT NULL     -- a JSON object
) STRICT;

CREATE TABLE statement_tenants (
    statement_id TEXT NOT NULL REFERENCES statements (id),
    tenant       TEXT NOT NULL,
    totals       TEXT NOT NULL, -- a JSON object
    PRIMARY KEY (statement_id, tenant)
) STRICT;
