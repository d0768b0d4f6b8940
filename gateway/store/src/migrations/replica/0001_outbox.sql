-- Receipts that PostgreSQL has not acknowledged.
CREATE TABLE outbox (
    -- AUTOINCREMENT, so that deleting up to a number never takes a later receipt with it.
    seq       INTEGER PRIMARY KEY AUTOINCREMENT,
    id        TEXT NOT NULL UNIQUE,
    tenant    TEXT NOT NULL,
    stored_at INTEGER NOT NULL,
    receipt   TEXT NOT NULL -- as JSON
) STRICT;

CREATE TABLE open_requests (
    id      TEXT PRIMARY KEY,
    process TEXT NOT NULL,
    receipt TEXT NOT NULL
) STRICT;

CREATE TABLE facts (
    name  TEXT PRIMARY KEY,
    value ANY NOT NULL
) STRICT;

-- The rest is a copy from PostgreSQL, with which the replica can start while that is away.
CREATE TABLE tenants (
    name       TEXT PRIMARY KEY,
    settings   TEXT NOT NULL,
    created_at INTEGER NOT NULL,
    deleted_at INTEGER
) STRICT;

CREATE TABLE keys (
    id         TEXT PRIMARY KEY,
    tenant     TEXT NOT NULL,
    settings   TEXT NOT NULL,
    created_at INTEGER NOT NULL,
    revoked_at INTEGER
) STRICT;

CREATE TABLE secrets (
    sha256     BLOB PRIMARY KEY,
    key_id     TEXT NOT NULL,
    expires_at INTEGER
) STRICT;

CREATE TABLE drained (
    upstream TEXT PRIMARY KEY
) STRICT;
