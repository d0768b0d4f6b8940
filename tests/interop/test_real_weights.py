"""With published weights, the built-in engine computes what Transformers does."""

import json
from pathlib import Path

import openai
import pytest

from harness.engines import Builtin

pytestmark = pytest.mark.full(part="engine")

REFERENCE = json.loads((Path(__file__).parents[1] / "reference" / "real-weights.json").read_text())


def client_of(engine):
    return openai.OpenAI(base_url=engine.url + "/v1", api_key="none", max_retries=0)


@pytest.mark.parametrize("model", REFERENCE["generators"])
def test_log_probabilities(model, tmp_path):
    expected = REFERENCE["generators"][model]
    with Builtin(tmp_path, model, "--quant", "none") as engine:
        reply = client_of(engine).chat.completions.create(
            model=model,
            messages=REFERENCE["messages"],
            temperature=0,
            max_tokens=len(expected["top5"]),
            logprobs=True,
            top_logprobs=20,
        )

    assert reply.usage.prompt_tokens == expected["prompt_tokens"]
    for token, top5 in zip(reply.choices[0].logprobs.content, expected["top5"], strict=True):
        found = {listed.id: listed.logprob for listed in token.top_logprobs}
        assert token.id == top5[0][0]
        assert {id: found[id] for id, _ in top5} == pytest.approx(dict(top5), abs=0.05)


@pytest.mark.parametrize(("quant", "tolerance"), [("none", 0.0005), ("q8_0", 0.005)])
@pytest.mark.parametrize("model", REFERENCE["embedders"])
def test_embeddings(model, quant, tolerance, tmp_path):
    expected = REFERENCE["embedders"][model]
    with Builtin(tmp_path, model, "--quant", quant) as engine:
        # The SDK asks for base64, and decodes it.
        reply = client_of(engine).embeddings.create(model=model, input=REFERENCE["texts"])

    assert reply.usage.prompt_tokens == expected["tokens"]
    for found, row in zip(reply.data, expected["embeddings"], strict=True):
        assert found.embedding == pytest.approx(row, abs=tolerance)


@pytest.mark.parametrize(("quant", "tolerance"), [("none", 0.001), ("q8_0", 0.02)])
@pytest.mark.parametrize("model", REFERENCE["cross_encoders"])
def test_scores(model, quant, tolerance, tmp_path):
    expected = REFERENCE["cross_encoders"][model]
    request = {"query": REFERENCE["query"], "documents": REFERENCE["texts"]}
    with Builtin(tmp_path, model, "--quant", quant) as engine:
        reply = client_of(engine).post("/rerank", body=request, cast_to=object)

    assert reply["usage"]["prompt_tokens"] == expected["tokens"]
    scores = {result["index"]: result["relevance_score"] for result in reply["results"]}
    assert scores == pytest.approx(dict(enumerate(expected["scores"])), abs=tolerance)
