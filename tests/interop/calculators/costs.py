"""Prints what LiteLLM and genai-prices make of each reply in a file, in their environment."""

import importlib
import json
import os
import sys
from pathlib import Path
from typing import Any

# Without this, importing LiteLLM fetches its price file.
os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"

litellm = importlib.import_module("litellm")
anthropic = importlib.import_module("litellm.llms.anthropic.chat.transformation")
genai_prices = importlib.import_module("genai_prices")

GENAI_PROVIDERS = {"gemini": "google", "xai": "x-ai", "bedrock": "aws"}
GENAI_RATES = {
    "input": "input_mtok",
    "cached_input": "cache_read_mtok",
    "cache_write": "cache_write_mtok",
    "cache_write_1h": "cache_write_1h_mtok",
    "output": "output_mtok",
    "audio_input": "input_audio_mtok",
    "audio_output": "output_audio_mtok",
    "search": "web_searches_kcount",
}


def by_litellm(case: dict[str, Any]) -> float:
    reply = case["reply"]
    if case["protocol"] == "responses":
        response = litellm.ResponsesAPIResponse(id="r", created_at=0, **reply)
    elif case["protocol"] == "messages":
        usage = anthropic.AnthropicConfig().calculate_usage(reply["usage"], None)
        response = litellm.ModelResponse(model=reply["model"], usage=usage)
    else:
        response = litellm.ModelResponse(**reply)
    cost: float = litellm.completion_cost(
        response,
        model=case["entry"],
        custom_llm_provider=case["provider"],
        service_tier=reply.get("service_tier"),
    )
    return cost


def by_genai_prices(case: dict[str, Any]) -> dict[str, Any] | None:
    provider = GENAI_PROVIDERS.get(case["provider"], case["provider"])
    flavor = case["protocol"]
    if flavor == "messages":
        flavor = "default" if provider == "anthropic" else "anthropic"
    reply = case["reply"]
    context = {"service_tier": reply.get("service_tier"), "speed": reply["usage"].get("speed")}
    try:
        usage = genai_prices.extract_usage(reply, provider_id=provider, api_flavor=flavor)
        price = usage.calc_price(price_context={key: it for key, it in context.items() if it})
    except (LookupError, ValueError):
        return None
    prompt = usage.usage.input_tokens
    rates = {unit: rate_of(price.model_price, key, prompt) for unit, key in GENAI_RATES.items()}
    return {"cost": str(price.total_price), "rates": rates}


def rate_of(model_price: Any, key: str, prompt_tokens: int) -> str | None:
    rate: Any = getattr(model_price, key, None)
    if hasattr(rate, "tiers"):
        passed = [tier.price for tier in rate.tiers if prompt_tokens > tier.start]
        rate = passed[-1] if passed else rate.base
    if rate is None:
        return None
    return str(rate / 1000 if key.endswith("_kcount") else rate)


if __name__ == "__main__":
    cases = json.loads(Path(sys.argv[1]).read_text())
    costs = [{"litellm": by_litellm(case), "genai": by_genai_prices(case)} for case in cases]
    print(json.dumps(costs))
