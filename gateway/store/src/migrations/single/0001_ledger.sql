-- Times are microseconds since 1970 (UTC). Money is billionths of the currency.

CREATE TABLE tenants (
    name       TEXT PRIMARY KEY,
    settings   TEXT NOT NULL, -- a JSON object
    created_at INTEGER NOT NULL,
    deleted_at INTEGER
) STRICT;

CREATE TABLE keys (
    seq        INTEGER PRIMARY KEY,
    id         TEXT NOT NULL UNIQUE,
    tenant     TEXT NOT NULL REFERENCES tenants (name),
    settings   TEXT NOT NULL, -- a JSON object
    created_at INTEGER NOT NULL,
    revoked_at INTEGER
) STRICT;

CREATE INDEX keys_by_tenant ON keys (tenant);

-- A secret that has been replaced keeps its row, so that it can never be adopted again.
CREATE TABLE secrets (
    sha256     BLOB PRIMARY KEY,
    key_id     TEXT NOT NULL REFERENCES keys (id),
    expires_at INTEGER
) STRICT;

CREATE INDEX secrets_by_key ON secrets (key_id);

CREATE TABLE audit (
    id      INTEGER PRIMARY KEY AUTOINCREMENT,
    at      INTEGER NOT NULL,
    actor   TEXT NOT NULL,
    action  TEXT NOT NULL,
    target  TEXT NOT NULL,
    details TEXT NOT NULL -- a JSON object
) STRICT;

CREATE INDEX audit_by_target ON audit (target);

CREATE TABLE receipts (
    -- AUTOINCREMENT, so that a reader's place in the ledger is never given to another row.
    seq                 INTEGER PRIMARY KEY AUTOINCREMENT,
    id                  TEXT NOT NULL UNIQUE,
    started_at          INTEGER NOT NULL,
    trace_id            TEXT,
    tenant              TEXT NOT NULL,
    key_id              TEXT NOT NULL,
    end_user            TEXT,
    session             TEXT,
    tags                TEXT, -- a JSON object, or NULL for none
    model               TEXT NOT NULL,
    served_model        TEXT NOT NULL,
    upstream            TEXT NOT NULL,
    route               TEXT NOT NULL,
    stream              INTEGER NOT NULL,
    outcome             TEXT NOT NULL,
    status              INTEGER,
    error_code          TEXT,
    upstream_status     INTEGER,
    attempts            TEXT, -- a JSON array, or NULL for none
    input_tokens        INTEGER,
    cached_input_tokens INTEGER,
    cache_write_tokens  INTEGER,
    output_tokens       INTEGER,
    reasoning_tokens    INTEGER,
    token_source        TEXT,
    budget_wait_ms      REAL,
    queue_ms            REAL,
    ttft_ms             REAL,
    ttft_source         TEXT,
    total_ms            REAL,
    itl_mean_ms         REAL,
    itl_p50_ms          REAL,
    itl_p99_ms          REAL,
    itl_max_ms          REAL,
    speed_method        TEXT,
    speed_tokens        INTEGER,
    speed_ms            REAL,
    tokens_per_second   REAL,
    engine_prefill_ms   REAL,
    engine_decode_ms    REAL,
    engine_itl_ms       REAL,
    draft_tokens        INTEGER,
    draft_accepted      INTEGER,
    price_input         INTEGER,
    price_cached_input  INTEGER,
    price_cache_write   INTEGER,
    price_output        INTEGER,
    cost                INTEGER,
    flags               TEXT  -- a JSON array, or NULL for none
) STRICT;

CREATE INDEX receipts_by_time ON receipts (started_at);
CREATE INDEX receipts_by_tenant ON receipts (tenant, started_at);
CREATE INDEX receipts_by_key ON receipts (key_id, started_at);
CREATE INDEX receipts_by_end_user ON receipts (end_user, started_at) WHERE end_user IS NOT NULL;
CREATE INDEX receipts_not_ok ON receipts (outcome, started_at) WHERE outcome <> 'ok';

-- Requests that have been running for a while, with the receipt they get if their process dies.
CREATE TABLE open_requests (
    id      TEXT PRIMARY KEY,
    process TEXT NOT NULL,
    receipt TEXT NOT NULL
) STRICT;

-- The sums of receipts that budgets are read from. An empty key_id stands for the whole tenant.
CREATE TABLE spend (
    tenant        TEXT NOT NULL,
    key_id        TEXT NOT NULL,
    slot          INTEGER NOT NULL, -- the start of a quarter of an hour
    tokens        INTEGER NOT NULL,
    cached_tokens INTEGER NOT NULL,
    cost          INTEGER NOT NULL,
    PRIMARY KEY (tenant, key_id, slot)
) STRICT, WITHOUT ROWID;
