-- A copy from PostgreSQL, as the tenants and keys are.
CREATE TABLE end_users (
    tenant   TEXT NOT NULL,
    name     TEXT NOT NULL,
    settings TEXT NOT NULL,
    PRIMARY KEY (tenant, name)
) STRICT;
