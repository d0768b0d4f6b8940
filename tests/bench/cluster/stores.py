"""Runs a command beside a new PostgreSQL and Valkey, whose URLs and process ids are added to it."""

import subprocess
import sys
import tempfile
from pathlib import Path

from harness.stores import Postgres, Valkey

with (
    tempfile.TemporaryDirectory() as folder,
    Postgres(Path(folder, "postgres")) as postgres,
    Valkey(Path(folder, "valkey")) as valkey,
):
    stores = [str(part) for it in (postgres, valkey) for part in (it.url, it.processes()[0])]
    sys.exit(subprocess.run([*sys.argv[1:], *stores], check=False).returncode)
