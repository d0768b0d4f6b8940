"""Quantised, the built-in engine is as near to Transformers as llama.cpp is."""

import json
import math
from pathlib import Path

import httpx2
import pytest

from harness.engines import MODELS, Builtin, LlamaCpp
from harness.process import PATIENCE_S

pytestmark = pytest.mark.full(part="engine")

REFERENCE = json.loads(
    (Path(__file__).parents[1] / "reference" / "smollm2-135m-instruct.json").read_text()
)


def contexts():
    """Each position of the reference, after the reference's own tokens."""
    for case in REFERENCE["cases"]:
        for position, likeliest in enumerate(case["top5"]):
            yield case["prompt_ids"] + case["greedy_ids"][:position], dict(likeliest)


def post(engine, path, **request):
    return (
        httpx2.post(engine.url + path, json=request, timeout=PATIENCE_S).raise_for_status().json()
    )


def expected_and_llama(llama):
    """By position and by the token's bytes, since OpenAI's completions give no ids."""
    pairs = {}
    for number, (prompt, expected) in enumerate(contexts()):
        # It fails if it samples part of a character. Its figures are from before the bias.
        plain = [[REFERENCE["cases"][0]["greedy_ids"][0], 100]]
        reply = post(llama, "/completion", prompt=prompt, n_predict=1, n_probs=20, logit_bias=plain)
        for found in reply["completion_probabilities"][0]["top_logprobs"]:
            if found["id"] in expected:
                pairs[number, bytes(found["bytes"])] = (expected[found["id"]], found["logprob"])
    return pairs


def bytes_of(name):
    if name.startswith("bytes:\\x"):
        return bytes.fromhex(name.removeprefix("bytes:").replace("\\x", ""))
    return name.encode()


def likeliest_of_builtin(builtin):
    found = {}
    for number, (prompt, _) in enumerate(contexts()):
        reply = post(builtin, "/v1/completions", prompt=prompt, max_tokens=1, logprobs=20)
        (likeliest,) = reply["choices"][0]["logprobs"]["top_logprobs"]
        found |= {(number, bytes_of(text)): logprob for text, logprob in likeliest.items()}
    return found


def root_mean_square(differences):
    return math.sqrt(sum(difference**2 for difference in differences) / len(differences))


@pytest.mark.parametrize(
    ("file", "at_load"),
    [("smol", "q8_0"), ("smol-q4_0", "q4_0"), ("smol-mixed", None), ("smol-low", None)],
)
def test_no_further_from_the_reference_than_llama_cpp(file, at_load, tmp_path):
    with LlamaCpp(tmp_path / "llama", model=file) as llama:
        theirs = expected_and_llama(llama)
    sources = [[MODELS / f"{file}.gguf"]] + [[REFERENCE["model"], "--quant", at_load]] * bool(
        at_load
    )

    for number, source in enumerate(sources):
        with Builtin(tmp_path / str(number), *source) as builtin:
            ours = likeliest_of_builtin(builtin)
        shared = theirs.keys() & ours.keys()
        their_error = root_mean_square([theirs[key][1] - theirs[key][0] for key in shared])
        our_error = root_mean_square([ours[key] - theirs[key][0] for key in shared])
        print(f"{source}: {our_error:.4f}, llama.cpp {their_error:.4f}, on {len(shared)} figures")

        assert len(shared) > 0.9 * 5 * len(list(contexts()))
        assert our_error <= 1.1 * their_error
