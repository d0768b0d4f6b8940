-- As a single node's seventh migration, which describes the tables and columns.

ALTER TABLE receipts
    ADD COLUMN cache_cause       TEXT,
    ADD COLUMN cache_message     BIGINT,
    ADD COLUMN cache_lost_tokens BIGINT,
    ADD COLUMN cache_lost_ms     DOUBLE PRECISION,
    ADD COLUMN cache_lost_cost   BIGINT,
    ADD COLUMN cache_previous    TEXT,
    ADD COLUMN cache_reason      TEXT,
    ADD COLUMN stalls            TEXT;

CREATE INDEX receipts_by_session ON receipts (session, started_at, seq) WHERE session IS NOT NULL;

CREATE TABLE queue_refusals (
    at       BIGINT NOT NULL,
    model    TEXT NOT NULL,
    upstream TEXT NOT NULL,
    requests BIGINT NOT NULL
);

CREATE INDEX queue_refusals_by_time ON queue_refusals (at);

-- The digests that it keys are in Valkey, and never here.
INSERT INTO facts VALUES ('digest_key', replace(gen_random_uuid()::text, '-', ''));
