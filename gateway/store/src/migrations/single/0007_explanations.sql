-- A receipt's `cache`. It is in columns, so that the report of misses is one query.
ALTER TABLE receipts ADD COLUMN cache_cause TEXT;
ALTER TABLE receipts ADD COLUMN cache_message INTEGER;
ALTER TABLE receipts ADD COLUMN cache_lost_tokens INTEGER;
ALTER TABLE receipts ADD COLUMN cache_lost_ms REAL;
ALTER TABLE receipts ADD COLUMN cache_lost_cost INTEGER;
ALTER TABLE receipts ADD COLUMN cache_previous TEXT;
ALTER TABLE receipts ADD COLUMN cache_reason TEXT;
ALTER TABLE receipts ADD COLUMN stalls TEXT; -- a JSON object

CREATE INDEX receipts_by_session ON receipts (session, started_at) WHERE session IS NOT NULL;

-- Requests that an upstream had no room for, which have no receipts. A row has those of about a second, from `at` on.
CREATE TABLE queue_refusals (
    at       INTEGER NOT NULL,
    model    TEXT NOT NULL,
    upstream TEXT NOT NULL,
    requests INTEGER NOT NULL
) STRICT;

CREATE INDEX queue_refusals_by_time ON queue_refusals (at);
