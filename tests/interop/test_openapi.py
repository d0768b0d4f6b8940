"""The admin API does what its OpenAPI document says, as far as schemathesis can tell."""

import sys
from pathlib import Path

import httpx2
import pytest
from openapi_spec_validator import validate

from harness.deploy import TINY_MODEL
from harness.gateway import Gateway
from harness.process import run

pytestmark = pytest.mark.full(part="admin")

SETTINGS = Path(__file__).parent / "schemathesis.toml"
HOOKS = Path(__file__).parent / "harness" / "schemathesis_hooks.py"


@pytest.fixture
def tiny(tmp_path):
    """With a real model, most of the time would go to the benchmarks that it orders."""
    with Gateway(tmp_path / "gateway", TINY_MODEL.name, "--model", TINY_MODEL) as gateway:
        yield gateway


def test_schemathesis_finds_nothing(tiny, tmp_path):
    # So that the lists have a receipt, a refusal and a warning to check.
    tiny.limit({"budgets": [{"tokens": 1, "per": "day", "enforce": False}]})
    tiny.client.generate(messages=[{"role": "user", "content": "Hi"}], max_tokens=2)
    httpx2.get(f"{tiny.base_url}/models")
    url = f"{tiny.admin_url}/admin/v1/openapi.json"
    authorization = f"Bearer {tiny.admin_token}"
    document = httpx2.get(url, headers={"authorization": authorization}).json()
    validate(document)

    schemathesis = Path(sys.executable).with_name("schemathesis")
    flags = ["--checks", "all", "--header", f"Authorization: {authorization}"]
    command = [schemathesis, "--config-file", SETTINGS, "run", url, *flags]
    printed = run(command, {"SCHEMATHESIS_HOOKS": str(HOOKS)}, cwd=tmp_path, patience_s=600)

    # schemathesis leaves out the route of the document itself.
    others = (it for path, it in document["paths"].items() if not url.endswith(path))
    assert f"Tested: {sum(map(len, others))}\n" in printed, printed
