-- As a single node's eighth migration, which describes the table.

CREATE TABLE traffic (
    detail   BIGINT NOT NULL,
    span     BIGINT NOT NULL,
    start    BIGINT NOT NULL,
    tenant   TEXT COLLATE "C" NOT NULL,
    model    TEXT COLLATE "C" NOT NULL,
    upstream TEXT COLLATE "C" NOT NULL,
    summary  BYTEA NOT NULL,
    PRIMARY KEY (detail, span, start, tenant, model, upstream)
) WITH (fillfactor = 70);

-- Waits for the replicas that are storing receipts, so that no lower number than the last is yet to be committed.
LOCK receipts IN SHARE MODE;

WITH latest (seq, started_at) AS (
    SELECT coalesce((SELECT max(seq) FROM receipts), 0), coalesce((SELECT max(started_at) FROM receipts), 0)
)
INSERT INTO facts SELECT 'traffic', json_build_object(
    'added', seq, 'backfill', json_build_object('last', seq, 'started_at', started_at, 'seq', seq + 1)
)::text FROM latest WHERE seq > 0 OR EXISTS (SELECT 1 FROM facts WHERE name = 'pruned_before');
