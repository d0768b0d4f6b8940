-- Sums of receipts and adjustments, which reports and budgets are read from. An empty label is one
-- that is absent, or that this detail does not keep.
CREATE TABLE usage (
    detail                  INTEGER NOT NULL, -- 0: model and upstream; 1: and tenant; 2: and key; 3: and end user and tags
    span                    INTEGER NOT NULL, -- 0: a quarter of an hour; 1: an hour; 2: a day; 3: a month, in UTC
    start                   INTEGER NOT NULL,
    tenant                  TEXT NOT NULL,
    key_id                  TEXT NOT NULL,
    end_user                TEXT NOT NULL,
    tags                    TEXT NOT NULL, -- a JSON object
    model                   TEXT NOT NULL,
    upstream                TEXT NOT NULL,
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
    cost                    INTEGER NOT NULL, -- adjusted_cost is part of it
    adjusted_cost           INTEGER NOT NULL,
    PRIMARY KEY (detail, span, start, tenant, key_id, end_user, tags, model, upstream)
) STRICT, WITHOUT ROWID;

WITH rollups (detail, span) AS (
    VALUES (0, 0), (1, 0), (1, 1), (1, 2), (1, 3), (2, 0), (2, 3), (3, 0), (3, 3)
)
INSERT INTO usage SELECT
    detail,
    span,
    CASE span
        WHEN 0 THEN started_at - started_at % 900000000
        WHEN 1 THEN started_at - started_at % 3600000000
        WHEN 2 THEN started_at - started_at % 86400000000
        ELSE unixepoch(started_at / 1000000, 'unixepoch', 'start of month') * 1000000
    END,
    iif(detail >= 1, tenant, ''),
    iif(detail >= 2, key_id, ''),
    iif(detail >= 3, coalesce(end_user, ''), ''),
    iif(detail >= 3, coalesce(tags, ''), ''),
    model,
    upstream,
    count(*),
    sum(outcome = 'ok'),
    sum(price_input IS NULL),
    sum(coalesce(input_tokens, 0)),
    sum(coalesce(cached_input_tokens, 0)),
    sum(coalesce(cache_write_tokens, 0)),
    sum(iif(cached_input_tokens IS NULL, coalesce(input_tokens, 0), 0)),
    sum(coalesce(output_tokens, 0)),
    sum(coalesce(reasoning_tokens, 0)),
    sum(iif(token_source = 'estimated' OR instr(flags, '"input_estimated"'), coalesce(input_tokens, 0), 0)),
    sum(iif(token_source = 'estimated', coalesce(output_tokens, 0), 0)),
    0,
    sum(coalesce(cost, 0)),
    0
FROM rollups, receipts
GROUP BY 1, 2, 3, 4, 5, 6, 7, 8, 9;

DROP TABLE spend;

CREATE INDEX receipts_by_model ON receipts (model, started_at);
CREATE INDEX receipts_by_upstream ON receipts (upstream, started_at);
CREATE INDEX receipts_past_100_ms ON receipts (started_at, seq, ttft_ms) WHERE ttft_ms >= 100;
CREATE INDEX receipts_past_1000_ms ON receipts (started_at, seq, ttft_ms) WHERE ttft_ms >= 1000;
CREATE INDEX receipts_past_10000_ms ON receipts (started_at, seq, ttft_ms) WHERE ttft_ms >= 10000;

CREATE TABLE adjustments (
    seq        INTEGER PRIMARY KEY AUTOINCREMENT,
    id         TEXT NOT NULL UNIQUE,
    created_at INTEGER NOT NULL,
    actor      TEXT NOT NULL,
    at         INTEGER NOT NULL, -- the time at which it counts
    tenant     TEXT NOT NULL REFERENCES tenants (name),
    key_id     TEXT REFERENCES keys (id),
    end_user   TEXT,
    model      TEXT,
    tokens     INTEGER NOT NULL,
    cost       INTEGER NOT NULL,
    reason     TEXT NOT NULL,
    reference  TEXT,
    UNIQUE (tenant, reference)
) STRICT;

CREATE INDEX adjustments_by_time ON adjustments (at);
CREATE INDEX adjustments_by_tenant ON adjustments (tenant);

-- A budget warns once for each share in each period, whatever restarts there are.
CREATE TABLE warnings (
    seq          INTEGER PRIMARY KEY AUTOINCREMENT,
    tenant       TEXT NOT NULL,
    occasion     TEXT NOT NULL, -- a JSON array of the key, the budget, the period and the share
    warning      TEXT NOT NULL, -- a JSON object
    period_end   INTEGER,
    attempts     INTEGER NOT NULL DEFAULT 0,
    due_at       INTEGER,       -- when the webhook is next tried, or NULL for never
    delivered_at INTEGER,
    UNIQUE (tenant, occasion)
) STRICT;

CREATE INDEX warnings_due ON warnings (due_at) WHERE due_at IS NOT NULL;
CREATE INDEX warnings_by_period_end ON warnings (period_end);

-- What is true of the ledger as a whole: its `currency`, and the time that it is `pruned_before`.
CREATE TABLE facts (
    name  TEXT PRIMARY KEY,
    value ANY NOT NULL
) STRICT;
