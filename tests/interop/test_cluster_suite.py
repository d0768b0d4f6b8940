"""The Rust tests of the store and of quotas, run again on a cluster in place of SQLite."""

import re
from pathlib import Path

import pytest

from harness.process import run

pytestmark = pytest.mark.full(part="cluster")

BLACK_BOX = [
    *("access::", "activity::", "admin::", "cancellation::", "durability::", "management::"),
    *("quotas::", "routing::", "shutdown::", "upgrade::", "usage::", "warnings::"),
    *("data_folder::", "isolation::", "quota_holds::", "prices::", "catalog::", "statements::"),
    *("end_user_limits::", "end_user_records::", "keyless::", "roles::", "sign_in::", "apply::"),
    "traffic::",
]

# These read the receipts from a single node's file, or expect it to have its folder to itself.
OF_SQLITE_ALONE = [
    *("with_full_durability", "running_requests_finish_and_every_receipt"),
    *("a_second_gateway_is_refused", "a_period_of_150_000_receipts"),
]


def passed(postgres, valkey, target, *arguments):
    stores = {"TACHO_TEST_POSTGRES": postgres.url, "TACHO_TEST_VALKEY": valkey.url}
    # The whole workspace, so that what `cargo test` built is used again.
    command = ["cargo", "test", "--locked", *target, "--", "--test-threads=4", *arguments]
    output = run(command, stores, Path(__file__).parents[2], patience_s=1_200)
    return sum(map(int, re.findall(r"(\d+) passed", output)))


def test_the_black_box_suite_passes_on_a_cluster(postgres, valkey):
    skipped = [f"--skip={name}" for name in OF_SQLITE_ALONE]
    assert passed(postgres, valkey, ["--test", "blackbox"], *BLACK_BOX, *skipped) >= 60
    (clusters,) = postgres.query("SELECT count(*) FROM pg_tables WHERE tablename = 'receipts'")
    assert int(clusters) >= 60


def test_reports_and_counters_agree_with_their_models(postgres, valkey):
    filters = [
        "--include-ignored",
        "ledger::usage::",
        "ledger::statements::",
        "ledger::traffic::",
        "ledger::outbox_erasure::",
        "cluster::counters::",
        "cluster::slots::",
    ]
    assert passed(postgres, valkey, ["--lib"], *filters) >= 15
    assert postgres.query("SELECT 1 FROM pg_tables WHERE tablename = 'usage'")
