"""Seeded replies with the usage that hosted providers report, for the models of a price file."""

import random
import re
from dataclasses import dataclass

from harness.calls import Json

# Each provider's `litellm_provider` values in the file.
PROVIDERS = {
    "openai": ["openai"],
    "anthropic": ["anthropic"],
    "gemini": ["gemini"],
    "xai": ["xai"],
    "bedrock": ["bedrock_converse"],
}


@dataclass
class Model:
    provider: str
    # Its key in the price file, and what the file says of it.
    key: str
    entry: Json

    @property
    def name(self) -> str:
        return self.key.removeprefix(f"{self.provider}/")

    @property
    def protocol(self) -> str:
        if "claude" in self.key:
            return "messages"
        return "responses" if self.entry["mode"] == "responses" else "chat"


def models_of(prices: Json, provider: str) -> list[Model]:
    return [
        Model(provider, key, entry)
        for key, entry in prices.items()
        if entry.get("litellm_provider") in PROVIDERS[provider]
        and entry.get("mode") in ("chat", "responses")
        and entry.get("input_cost_per_token")
        and "output_cost_per_token" in entry
        and "/" not in key.removeprefix(f"{provider}/")
    ]


def reply(model: Model, rng: random.Random) -> Json:
    """A whole reply in the model's protocol."""
    prompt = prompt_size(model, rng)
    cached = part(prompt, rng)
    writes_cache = model.protocol == "messages" or "cache_creation_input_token_cost" in model.entry
    written = part(prompt - cached, rng) if writes_cache and model.provider != "gemini" else 0
    output = rng.randint(1, 20_000)
    counts = (prompt, cached, written, output)
    if model.protocol == "messages":
        return message(model, counts, rng)
    tiers = [tier for tier in ("flex", "priority") if f"input_cost_per_token_{tier}" in model.entry]
    tier = {"service_tier": rng.choice(["default", *tiers])} if model.provider != "xai" else {}
    if model.protocol == "responses":
        return {**response(model, counts, rng), **tier}
    return {**completion(model, counts, rng), **tier}


def prompt_size(model: Model, rng: random.Random) -> int:
    """Often at a threshold, or just beside one."""
    thresholds = sorted(set(re.findall(r"above_(\d+)k_tokens", " ".join(model.entry))))
    if thresholds and rng.random() < 0.3:
        return int(rng.choice(thresholds)) * 1_000 + rng.randint(-1, 1)
    return rng.randint(1, rng.choice([2_000, 100_000, 600_000]))


def part(whole: int, rng: random.Random) -> int:
    return rng.choice([0, rng.randint(0, whole)])


def completion(model: Model, counts: tuple[int, int, int, int], rng: random.Random) -> Json:
    prompt, cached, written, output = counts
    of_prompt = {"cached_tokens": cached}
    of_output = {"reasoning_tokens": part(output, rng)}
    if written:
        of_prompt["cache_write_tokens"] = written
    if "input_cost_per_audio_token" in model.entry:
        of_prompt["audio_tokens"] = part(prompt - cached - written, rng)
    if "output_cost_per_audio_token" in model.entry:
        of_output["audio_tokens"] = part(output - of_output["reasoning_tokens"], rng)
    # xAI leaves reasoning out of `completion_tokens`.
    visible = output - of_output["reasoning_tokens"] if model.provider == "xai" else output
    usage = {
        "prompt_tokens": prompt,
        "completion_tokens": visible,
        "total_tokens": prompt + output,
        "prompt_tokens_details": of_prompt,
        "completion_tokens_details": of_output,
    }
    answer: Json = {"role": "assistant", "content": "a"}
    if "-search-" in model.name:
        source = {"url": "https://example.com", "title": "t", "start_index": 0, "end_index": 1}
        answer["annotations"] = [{"type": "url_citation", "url_citation": source}]
    choice = {"index": 0, "message": answer, "finish_reason": "stop"}
    return {"model": model.name, "choices": [choice], "usage": usage}


def response(model: Model, counts: tuple[int, int, int, int], rng: random.Random) -> Json:
    prompt, cached, written, output = counts
    usage = {
        "input_tokens": prompt,
        "output_tokens": output,
        "total_tokens": prompt + output,
        "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": written},
        "output_tokens_details": {"reasoning_tokens": part(output, rng)},
    }
    action = {"type": "search", "query": "q"}
    search = {"type": "web_search_call", "id": "ws", "status": "completed", "action": action}
    searches = part(3, rng) if "search_context_cost_per_query" in model.entry else 0
    items = [{**search, "id": f"ws_{number}"} for number in range(searches)]
    return {"model": model.name, "status": "completed", "output": items, "usage": usage}


def message(model: Model, counts: tuple[int, int, int, int], rng: random.Random) -> Json:
    prompt, cached, written, output = counts
    has_rate = "cache_creation_input_token_cost_above_1hr" in model.entry
    for_an_hour = part(written, rng) if has_rate else 0
    usage: Json = {
        "input_tokens": prompt - cached - written,
        "cache_read_input_tokens": cached,
        "cache_creation_input_tokens": written,
        "cache_creation": {
            "ephemeral_5m_input_tokens": written - for_an_hour,
            "ephemeral_1h_input_tokens": for_an_hour,
        },
        "output_tokens": output,
    }
    if model.provider == "anthropic":
        multipliers = model.entry.get("provider_specific_entry", {})
        if "search_context_cost_per_query" in model.entry:
            usage["server_tool_use"] = {"web_search_requests": part(3, rng)}
        if "fast" in multipliers:
            usage["speed"] = rng.choice(["standard", "fast"])
        if "us" in multipliers:
            usage["inference_geo"] = rng.choice(["global", "us"])
    content = [{"type": "text", "text": "a"}]
    whole = {"type": "message", "role": "assistant", "content": content, "stop_reason": "end_turn"}
    return {**whole, "model": model.name, "usage": usage}
