"""Several choices or prompts in one call, of which llama.cpp's blocking usage counts only one."""

import openai
import pytest

from harness.compare import both_ways, steady
from harness.requests import CHAT, COMPLETION, STREAM_WITH_USAGE, uncached

PROMPTS = [COMPLETION["prompt"], "The three primary colours are"]


def without(body, *fields):
    return steady({key: value for key, value in body.items() if key not in fields})


@pytest.mark.parametrize("call", [CHAT, COMPLETION], ids=["chat", "completion"])
def test_two_choices_are_both_counted(llama, llama_gateway, call):
    direct, relayed = both_ways(llama, llama_gateway, {**call, "n": 2})

    assert without(relayed.body, "usage") == without(direct.body, "usage")
    assert [choice["finish_reason"] for choice in relayed.body["choices"]] == ["length"] * 2
    cap, prompt_tokens = call["max_tokens"], direct.body["usage"]["prompt_tokens"]
    assert direct.body["usage"]["completion_tokens"] == cap
    assert relayed.body["usage"] == {
        **direct.body["usage"],
        "completion_tokens": 2 * cap,
        "total_tokens": prompt_tokens + 2 * cap,
    }
    tokens = llama_gateway.receipt(relayed.request_id)["tokens"]
    assert (tokens["input"], tokens["output"]) == (prompt_tokens, 2 * cap)


def test_two_streamed_choices_are_both_counted(llama, llama_gateway):
    direct, relayed = both_ways(llama, llama_gateway, {**CHAT, "n": 2, **STREAM_WITH_USAGE})

    usages = [chunk["usage"] for chunk in direct.documents if chunk.get("usage")]
    assert len(usages) == 2
    tokens = llama_gateway.receipt(relayed.request_id)["tokens"]
    assert tokens["input"] == usages[0]["prompt_tokens"]
    assert tokens["output"] == sum(usage["completion_tokens"] for usage in usages)


def test_two_choices_that_cannot_be_streamed_are_refused(llama_gateway):
    with pytest.raises(openai.BadRequestError) as caught:
        llama_gateway.client.generate(**CHAT, n=2, logprobs=True)
    assert (caught.value.code, caught.value.param) == ("unsupported_parameter", "n")


def test_two_prompts_are_both_counted(llama, llama_gateway):
    alone = [
        llama.client.generate(**uncached({**COMPLETION, "prompt": prompt})).body["usage"]
        for prompt in PROMPTS
    ]
    direct, relayed = both_ways(llama, llama_gateway, {**COMPLETION, "prompt": PROMPTS})

    assert without(relayed.body, "usage") == without(direct.body, "usage")
    assert [choice["index"] for choice in relayed.body["choices"]] == [0, 1]
    tokens = llama_gateway.receipt(relayed.request_id)["tokens"]
    for ours, theirs in {"input": "prompt_tokens", "output": "completion_tokens"}.items():
        total = sum(usage[theirs] for usage in alone)
        assert tokens[ours] == relayed.body["usage"][theirs] == total


def test_ollama_ignores_n_and_is_charged_for_one_choice(ollama, ollama_gateway):
    direct, relayed = both_ways(ollama, ollama_gateway, {**CHAT, "n": 2})

    assert steady(relayed.body) == steady(direct.body)
    assert len(relayed.body["choices"]) == 1
    assert ollama_gateway.receipt(relayed.request_id)["tokens"]["output"] == CHAT["max_tokens"]
