-- The end users and the tags that a tenant's totals have rows for. Any past the bound are folded into one.
CREATE TABLE labels (
    tenant    TEXT NOT NULL,
    kind      TEXT NOT NULL, -- end_user or tag
    name      TEXT NOT NULL, -- a tag's is NAME=VALUE
    last_seen INTEGER,
    PRIMARY KEY (tenant, kind, name)
) STRICT, WITHOUT ROWID;

INSERT INTO labels
SELECT tenant, 'end_user', end_user, min(max(start) + 31 * 86400000000, unixepoch() * 1000000)
FROM usage WHERE detail = 3 AND span = 3 AND end_user <> '' GROUP BY tenant, end_user;

CREATE TABLE label_counts (
    tenant TEXT NOT NULL,
    kind   TEXT NOT NULL,
    count  INTEGER NOT NULL,
    PRIMARY KEY (tenant, kind)
) STRICT;

INSERT INTO label_counts SELECT tenant, kind, count(*) FROM labels GROUP BY tenant, kind;

-- What a receipt has in the totals, where that was folded. NULL means the same as the receipt's own.
ALTER TABLE receipts ADD COLUMN folded_end_user TEXT;
ALTER TABLE receipts ADD COLUMN folded_tags TEXT;

-- What the budgets of end users and of tags are read from. The name leads the key, so one is found among millions.
CREATE TABLE label_spend (
    tenant        TEXT NOT NULL,
    kind          TEXT NOT NULL,
    name          TEXT NOT NULL,    -- an end user's is empty for the requests that name none
    key_id        TEXT NOT NULL,
    start         INTEGER NOT NULL, -- of a quarter of an hour, or 0 for all that is older than any month
    tokens        INTEGER NOT NULL,
    cached_tokens INTEGER NOT NULL,
    cost          INTEGER NOT NULL,
    PRIMARY KEY (tenant, kind, name, key_id, start)
) STRICT, WITHOUT ROWID;

CREATE INDEX label_spend_by_time ON label_spend (start) WHERE start > 0;

-- Receipts are added by the backfill.
INSERT INTO label_spend
SELECT tenant, 'end_user', end_user, coalesce(key_id, ''), at - at % 900000000, sum(tokens), 0, sum(cost)
FROM adjustments WHERE end_user IS NOT NULL GROUP BY 1, 2, 3, 4, 5;

-- The end users that have settings of their own.
CREATE TABLE end_users (
    tenant   TEXT NOT NULL REFERENCES tenants (name),
    name     TEXT NOT NULL,
    settings TEXT NOT NULL, -- a JSON object
    PRIMARY KEY (tenant, name)
) STRICT;

-- The start of the key's latest receipt that has been deleted.
ALTER TABLE keys ADD COLUMN last_pruned_use INTEGER;

ALTER TABLE audit ADD COLUMN verified INTEGER NOT NULL DEFAULT 0;

-- Those who have signed in to the admin listener.
CREATE TABLE sessions (
    sha256     BLOB PRIMARY KEY, -- of the cookie's value
    name       TEXT NOT NULL,
    member_of  TEXT NOT NULL,    -- a JSON list of the provider's groups
    expires_at INTEGER NOT NULL
) STRICT;
