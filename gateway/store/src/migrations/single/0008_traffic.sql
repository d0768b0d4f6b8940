-- Rollups of receipts and refusals, which traffic and envelopes are read from. An empty label is one that is absent,
-- or that this detail does not keep.
CREATE TABLE traffic (
    detail   INTEGER NOT NULL, -- 0: traffic by model; 1: and by tenant; 2: the envelope, by served model and upstream
    span     INTEGER NOT NULL, -- in seconds: 1, 60, 900, 3600 or 86400, in UTC
    start    INTEGER NOT NULL,
    tenant   TEXT NOT NULL,
    model    TEXT NOT NULL,
    upstream TEXT NOT NULL,
    summary  BLOB NOT NULL,    -- counts and histograms, in LEB128
    PRIMARY KEY (detail, span, start, tenant, model, upstream)
) STRICT, WITHOUT ROWID;

-- The receipts that are there already are added while the gateway serves, from the latest back.
WITH latest (seq, started_at) AS (
    SELECT coalesce((SELECT max(seq) FROM receipts), 0), coalesce((SELECT max(started_at) FROM receipts), 0)
)
INSERT INTO facts SELECT 'traffic', json_object(
    'added', seq, 'backfill', json_object('last', seq, 'started_at', started_at, 'seq', seq + 1)
) FROM latest WHERE seq > 0 OR EXISTS (SELECT 1 FROM facts WHERE name = 'pruned_before');
