"""Limits, as the official SDK and real engines meet them."""

import openai
import pytest

COUNT = [{"role": "user", "content": "Count from one to two hundred, in words."}]


def test_the_sdk_backs_off_on_a_rate_refusal_and_then_succeeds(llama_gateway):
    sdk = llama_gateway.client.sdk.with_options(max_retries=2)
    first = sdk.chat.completions.create(model="smol", messages=COUNT, max_tokens=1)
    # The next call leaves the bucket in debt by a tenth, which takes six seconds to repay.
    llama_gateway.limit({"tokens_per_minute": int(first.usage.total_tokens / 1.1)})

    for _ in range(2):
        assert sdk.chat.completions.create(model="smol", messages=COUNT, max_tokens=1).choices

    assert [refusal["code"] for refusal in llama_gateway.refusals()] == ["rate_limit_exceeded"]


def test_the_sdk_does_not_retry_a_spent_budget(llama_gateway):
    llama_gateway.limit({"budgets": [{"tokens": 0, "per": "day"}]})
    sdk = llama_gateway.client.sdk.with_options(max_retries=2)

    with pytest.raises(openai.RateLimitError) as raised:
        sdk.chat.completions.create(model="smol", messages=COUNT)

    assert raised.value.code == "insufficient_quota"
    assert len(llama_gateway.refusals()) == 1


@pytest.mark.parametrize("stream", [True, False], ids=["stream", "blocking"])
def test_a_budget_makes_every_engine_obey_the_cap(gateway, stream):
    """Left to itself, Ollama ignores `max_completion_tokens`."""
    gateway.limit({"budgets": [{"tokens": 10_000, "per": "month"}]})

    reply = gateway.client.generate(messages=COUNT, max_completion_tokens=3, stream=stream)

    receipt = gateway.receipt(reply.request_id)
    assert (receipt["outcome"], receipt["tokens"]["output"]) == ("ok", 3)
