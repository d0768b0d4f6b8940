-- As a single node's sixth migration, which describes the tables and columns.

CREATE TABLE labels (
    tenant    TEXT COLLATE "C" NOT NULL,
    kind      TEXT COLLATE "C" NOT NULL,
    name      TEXT COLLATE "C" NOT NULL,
    last_seen BIGINT,
    PRIMARY KEY (tenant, kind, name)
) WITH (fillfactor = 70);

INSERT INTO labels
SELECT tenant, 'end_user', end_user, least(max(start) + 31 * 86400000000, extract(epoch FROM now())::bigint * 1000000)
FROM usage WHERE detail = 3 AND span = 3 AND end_user <> '' GROUP BY tenant, end_user;

CREATE TABLE label_counts (
    tenant TEXT COLLATE "C" NOT NULL,
    kind   TEXT COLLATE "C" NOT NULL,
    count  BIGINT NOT NULL,
    PRIMARY KEY (tenant, kind)
);

INSERT INTO label_counts SELECT tenant, kind, count(*) FROM labels GROUP BY tenant, kind;

ALTER TABLE receipts ADD COLUMN folded_end_user TEXT, ADD COLUMN folded_tags TEXT;

CREATE TABLE label_spend (
    tenant        TEXT COLLATE "C" NOT NULL,
    kind          TEXT COLLATE "C" NOT NULL,
    name          TEXT COLLATE "C" NOT NULL,
    key_id        TEXT COLLATE "C" NOT NULL,
    start         BIGINT NOT NULL,
    tokens        BIGINT NOT NULL,
    cached_tokens BIGINT NOT NULL,
    cost          BIGINT NOT NULL,
    PRIMARY KEY (tenant, kind, name, key_id, start)
) WITH (fillfactor = 70);

CREATE INDEX label_spend_by_time ON label_spend (start) WHERE start > 0;

INSERT INTO label_spend
SELECT tenant, 'end_user', end_user, coalesce(key_id, ''), at - at % 900000000, sum(tokens), 0, sum(cost)
FROM adjustments WHERE end_user IS NOT NULL GROUP BY 1, 2, 3, 4, 5;

CREATE TABLE end_users (
    tenant   TEXT COLLATE "C" NOT NULL REFERENCES tenants (name),
    name     TEXT COLLATE "C" NOT NULL,
    settings TEXT NOT NULL,
    PRIMARY KEY (tenant, name)
);

ALTER TABLE keys ADD COLUMN last_pruned_use BIGINT;

ALTER TABLE audit ADD COLUMN verified BIGINT NOT NULL DEFAULT 0;

CREATE TABLE sessions (
    sha256     BYTEA PRIMARY KEY,
    name       TEXT NOT NULL,
    member_of  TEXT NOT NULL,
    expires_at BIGINT NOT NULL
);
