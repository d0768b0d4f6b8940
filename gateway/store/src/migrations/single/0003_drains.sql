-- Upstreams that an operator has taken out of service.
CREATE TABLE drained (
    upstream TEXT PRIMARY KEY
) STRICT;
