-- The latest benchmarks, each as JSON.
CREATE TABLE benchmarks (
    seq INTEGER PRIMARY KEY AUTOINCREMENT,
    benchmark TEXT NOT NULL
) STRICT;
