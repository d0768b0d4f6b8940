"""The examples in the README and the manual run as printed."""

import re
import sys
from pathlib import Path

from harness.engines import TACHO
from harness.process import run

ROOT = Path(__file__).parents[2]
README = ROOT / "README.md"


def test_python_example_leaves_two_receipts(llama_gateway):
    example = re.search(r"^```python\n(.*?)^```", README.read_text(), re.DOTALL | re.MULTILINE)
    assert example, "README.md has no Python example"
    env = {"OPENAI_BASE_URL": llama_gateway.base_url, "OPENAI_API_KEY": llama_gateway.key}

    assert run([sys.executable, "-c", example[1]], env).strip()

    calls = [(receipt["stream"], receipt["outcome"]) for receipt in llama_gateway.receipts()]
    assert sorted(calls) == [(False, "ok"), (True, "ok")]


def test_every_curl_in_the_manual_succeeds(llama_gateway):
    pages = "".join(page.read_text() for page in sorted((ROOT / "docs").glob("*.md")))
    examples = "".join(re.findall(r"^```sh\n(curl .*?)^```", pages, re.DOTALL | re.MULTILINE))
    examples = examples.replace("http://127.0.0.1:4100/v1", llama_gateway.base_url)
    examples = examples.replace("http://127.0.0.1:4101", llama_gateway.admin_url)
    strict_curl = 'curl() { command curl --noproxy "*" -sS --fail-with-body "$@"; }\n'
    env = {"KEY": llama_gateway.key, "TACHO_ADMIN_TOKEN": llama_gateway.admin_token}

    printed = run(["bash", "-ec", strict_curl + examples], env)

    assert '"tenant":"acme"' in printed
    assert llama_gateway.receipts()[-1]["tags"] == {"team": "search", "env": "dev"}


def test_every_management_command_in_the_manual_succeeds(llama_gateway):
    pages = README.read_text() + (ROOT / "docs" / "cli.md").read_text()
    commands = "tenants|keys|end-users|usage|requests|upstreams|cluster|envelope|bench|reload"
    commands += "|cache-misses|costs|capacity"
    examples = re.findall(rf"^tacho (?:{commands}).*$", pages, re.MULTILINE)
    llama_gateway.client.generate(messages=[{"role": "user", "content": "Hi"}], max_tokens=2)
    script = "\n".join([f'tacho() {{ "{TACHO}" "$@"; }}', *examples])

    printed = run(["bash", "-ec", script], {"TACHO_DATA_DIR": str(llama_gateway.data_dir)})

    assert "40.00/month" in printed
    assert re.search(r"^default +1 +\d+ +\d+ +2 ", printed, re.MULTILINE)
