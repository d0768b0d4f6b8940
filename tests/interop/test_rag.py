"""The manual's RAG app runs as printed: LangChain on three real models in one `tacho` process."""

import re
import shlex
from pathlib import Path

import pytest

from harness.engines import BUILTIN_MODEL, HUB_VARIABLES
from harness.gateway import Gateway
from harness.process import CACHE, run

INTEROP = Path(__file__).parent
PAGE = INTEROP.parents[1] / "docs" / "several-models.md"
INSTALL_PATIENCE_S = 600


def example(language):
    return re.search(rf"^```{language}\n(.*?)^```", PAGE.read_text(), re.DOTALL | re.MULTILINE)[1]


@pytest.mark.full(part="engine")
def test_langchain_embeds_reranks_and_chats_on_one_process(tmp_path):
    install = "source toolchain.sh; source langchain.sh; install_langchain"
    run(["bash", "-euo", "pipefail", "-c", install], cwd=INTEROP, patience_s=INSTALL_PATIENCE_S)
    flags = shlex.split(example("sh").removeprefix("tacho serve").replace("\\\n", ""))

    with Gateway(tmp_path, BUILTIN_MODEL, *flags, **HUB_VARIABLES) as gateway:
        url = gateway.base_url.removesuffix("/v1")
        app = example("python").replace("http://127.0.0.1:4100", url)
        python = CACHE / "langchain" / "bin" / "python"
        printed = run([python, "-c", app], {"OPENAI_API_KEY": gateway.key})
        receipts = gateway.receipts()[::-1]

    best, answer = printed.split("\n", 1)
    assert best == "The office cat is called Biscuit."
    assert "Biscuit" in answer
    assert [(receipt["route"], receipt["flags"]) for receipt in receipts] == [
        ("/v1/embeddings", ["cold_load"]),
        ("/v1/embeddings", []),
        ("/v2/rerank", ["cold_load"]),
        ("/v1/chat/completions", ["cold_load"]),
    ]
    assert all(receipt["tokens"]["source"] == "usage" for receipt in receipts)
