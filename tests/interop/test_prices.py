"""Costs from LiteLLM's own price file, against its calculator and against genai-prices."""

import json
import random
from collections import Counter
from decimal import Decimal
from pathlib import Path

import httpx2
import pytest

from harness.billed_replies import PROVIDERS, models_of, reply
from harness.gateway import Gateway
from harness.process import CACHE, run
from harness.scripted import Scripted

pytestmark = pytest.mark.xdist_group("prices")

CASES_PER_PROVIDER = 800
ROUTES = {"chat": "chat/completions", "messages": "messages", "responses": "responses"}
CALCULATORS = CACHE / "calculators"


def price_file():
    (path,) = CALCULATORS.glob(
        "lib/*/site-packages/litellm/model_prices_and_context_window_backup.json"
    )
    return path


def config(url, models):
    text = f'[catalog]\nsource = "{price_file()}"\n'
    for provider in PROVIDERS:
        text += (
            f'[[upstreams]]\nname = "{provider}"\nurl = "{url}"\nkind = "compatible"\n'
            f'catalog_provider = "{provider}"\nstream_blocking = false\n'
            'protocols = ["chat", "messages", "responses"]\n'
        )
    for model in models:
        text += (
            f'[[models]]\nname = "{model.provider} {model.name}"\n'
            f'upstream_model = "{model.name}"\nupstreams = ["{model.provider}"]\n'
        )
    return text


@pytest.fixture(scope="module")
def priced(tmp_path_factory):
    """Each case with Tacho's receipt and the two calculators' costs."""
    folder = tmp_path_factory.mktemp("prices")
    prices, rng = json.loads(price_file().read_text()), random.Random(19)
    models = {provider: models_of(prices, provider) for provider in PROVIDERS}
    chosen = [rng.choice(some) for some in models.values() for _ in range(CASES_PER_PROVIDER)]
    every_model = {(it.provider, it.name): it for some in models.values() for it in some}.values()
    cases = []
    with (
        Scripted() as upstream,
        Gateway.configured(config(upstream.url, every_model), folder / "tacho") as gateway,
        httpx2.Client(base_url=gateway.base_url, headers={"x-api-key": gateway.key}) as http,
    ):
        for model in chosen:
            case = {"provider": model.provider, "entry": model.key, "protocol": model.protocol}
            case["reply"] = reply(model, rng)
            body = {"model": f"{model.provider} {model.name}", "reply": case["reply"]}
            body |= {"messages": [], "input": "a", "max_tokens": 64_000}
            answer = http.post(ROUTES[model.protocol], json=body).raise_for_status()
            case["receipt"] = http.get(f"receipts/{answer.headers['x-tacho-request-id']}").json()
            cases.append(case)
    (folder / "cases.json").write_text(json.dumps(cases))
    script = Path(__file__).parent / "calculators" / "costs.py"
    costs = json.loads(run([CALCULATORS / "bin" / "python", script, folder / "cases.json"]))
    return [case | cost for case, cost in zip(cases, costs, strict=True)]


def agrees(case, cost):
    """Tacho rounds to the billionth, and LiteLLM adds floats."""
    return abs(Decimal(case["receipt"]["cost"]) - Decimal(cost)) <= Decimal("1e-9")


def test_costs_equal_those_of_litellms_calculator(priced):
    assert [case for case in priced if not agrees(case, case["litellm"])] == []
    receipts = [case["receipt"] for case in priced]
    units = Counter(line["unit"] for receipt in receipts for line in receipt["lines"])
    tiers = Counter(receipt["service_tier"] for receipt in receipts)
    print(len({case["entry"] for case in priced}), "models", units, tiers)
    assert min(units[unit] for unit in ("cache_write_1h", "audio_output", "search")) > 30
    assert min(tiers[tier] for tier in ("flex", "priority", "fast")) > 30


def cause_of_difference(case):
    """Why genai-prices has another cost, or None if nothing explains that."""
    usage, lines, theirs = case["reply"]["usage"], case["receipt"]["lines"], case["genai"]["rates"]
    ratios = {
        line["unit"]: Decimal(theirs[line["unit"]]) / Decimal(line["rate"])
        for line in lines
        if theirs[line["unit"]] is not None
    }
    has_other_rates = set(ratios.values()) != {1}
    if usage.get("inference_geo") == "us" and has_other_rates:
        return "it has no surcharge for a region"
    if case["provider"] == "bedrock" and set(ratios.values()) == {Decimal("1.1")}:
        return "it takes a Bedrock id with no prefix for a regional one"
    if case["receipt"]["service_tier"] in ("flex", "priority", "fast") and has_other_rates:
        return "its list lacks the service tier, or has other rates for it"
    if has_other_rates:
        return "its list has other rates or thresholds"
    if len(ratios) < len(lines):
        return "its list lacks the rate of a unit"
    if case["protocol"] == "responses" and "search" in ratios:
        return "it does not count the searches of a response"
    return None


def test_every_difference_from_genai_prices_has_a_known_cause(priced):
    known = [case for case in priced if case["genai"]]
    differing = [case for case in known if not agrees(case, case["genai"]["cost"])]
    print(
        len(known),
        "known,",
        len(differing),
        "differ:",
        Counter(map(cause_of_difference, differing)),
    )
    assert [case for case in differing if not cause_of_difference(case)] == []
    assert len(known) - len(differing) > len(priced) / 3
