"""The admin API does what its OpenAPI document says, as far as schemathesis can tell."""

import sys
from pathlib import Path

import httpx2
from openapi_spec_validator import validate

from harness.process import run

SETTINGS = Path(__file__).parent / "schemathesis.toml"


def test_schemathesis_finds_nothing(llama_gateway, tmp_path):
    # So that the lists have a receipt, a refusal and a warning to check.
    llama_gateway.limit({"budgets": [{"tokens": 1, "per": "day", "enforce": False}]})
    llama_gateway.client.generate(messages=[{"role": "user", "content": "Hi"}], max_tokens=2)
    httpx2.get(f"{llama_gateway.base_url}/models")
    url = f"{llama_gateway.admin_url}/admin/v1/openapi.json"
    authorization = f"Bearer {llama_gateway.admin_token}"
    validate(httpx2.get(url, headers={"authorization": authorization}).json())

    schemathesis = Path(sys.executable).with_name("schemathesis")
    flags = ["--checks", "all", "--header", f"Authorization: {authorization}"]
    command = [schemathesis, "--config-file", SETTINGS, "run", url, *flags]
    printed = run(command, {}, cwd=tmp_path, patience_s=600)

    assert "Tested: 37" in printed
