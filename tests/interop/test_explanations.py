"""Plants cache misses, stalls and overload on real engines, and checks what Tacho infers."""

import json
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from decimal import Decimal

import pytest

from harness.engines import TACHO, Builtin, LlamaCpp
from harness.gateway import Gateway
from harness.process import run
from harness.torch_engines import CHECKPOINT, SUPPORT, Vllm

TEMPLATE = SUPPORT / "tools.jinja"
SLOW = pytest.mark.full(part="explanations")
# These start engines of their own, and their times hold only if one worker runs them in turn.
KINDS = ("llama.cpp", "vLLM", "builtin")
ENGINES = [pytest.param(kind, marks=SLOW) for kind in KINDS]

WORDS = ["river", "stone", "winter", "horse", "garden", "letter", "market", "window", "bridge"]
# A token of the model's vocabulary that ends no reply.
ENDLESS = {"logit_bias": {"1000": 100}}


def start(kind, folder, port=None, slots=4):
    """With a cache of about 2,000 tokens, so that it can be filled."""
    if kind == "llama.cpp":
        flags = ("--chat-template-file", TEMPLATE, "--metrics")
        return LlamaCpp(folder, *flags, port=port, slots=slots)
    if kind == "vLLM":
        return Vllm(folder, "--kv-cache-memory-bytes", "110000000", port=port)
    model = folder.with_suffix(".model")
    model.mkdir()
    for file in CHECKPOINT.glob("*.*"):
        (model / file.name).symlink_to(file)
    (model / "chat_template.jinja").write_text(TEMPLATE.read_text())
    flags = ("--context", "2048", "--kv-tokens", "2304", "--threads", "1", "--draft-tokens", "0")
    return Builtin(folder, model, *flags, port=port)


def serving(folder, *engines, upstream="", model=""):
    names = [f"engine-{number}" for number in range(len(engines))]
    config = "".join(
        f'[[upstreams]]\nname = "{name}"\nurl = "{engine.url}"\n{upstream}\n'
        for name, engine in zip(names, engines, strict=True)
    )
    config += f'[[models]]\nname = "smol"\nupstreams = {names}\n{model}\n'
    return Gateway.configured(config, folder)


def words(rng, count):
    return " ".join(rng.choices(WORDS, k=count))


class Conversation:
    """About 350 tokens that no other conversation shares. Every second one names its session."""

    def __init__(self, gateway, rng):
        self.gateway, self.rng = gateway, rng
        name = words(rng, 6).replace(" ", "_")
        self.headers = {"x-tacho-session": name} if rng.random() < 0.5 else {}
        tool = {"name": name, "description": words(rng, 20), "parameters": {"type": "object"}}
        self.request = {
            "chat_template_kwargs": {"persona": words(rng, 8)},
            "tools": [{"type": "function", "function": tool}],
            "messages": [
                {"role": "system", "content": "It is 09:00. " + words(rng, 70)},
                {"role": "user", "content": words(rng, 30)},
                {"role": "assistant", "content": words(rng, 30)},
                {"role": "user", "content": words(rng, 90)},
            ],
        }
        self.last = self.send()

    def send(self):
        body = deepcopy(self.request)
        reply = self.gateway.client.generate(
            messages=body.pop("messages"),
            max_tokens=2,
            stream=self.rng.random() < 0.5,
            extra_body=body,
            extra_headers=self.headers,
        )
        return self.gateway.receipt(reply.request_id)

    def go_on(self):
        self.request["messages"] += [
            {"role": "assistant", "content": words(self.rng, self.rng.randrange(1, 20))},
            {"role": "user", "content": words(self.rng, self.rng.randrange(1, 20))},
        ]
        self.previous, self.last = self.last, self.send()
        return self.last


def change(request, cause, rng):
    """Returns the position of the message that it has changed, if it is one."""
    if cause == "tools_changed":
        request["tools"][0]["function"]["description"] = words(rng, 20)
    elif cause == "settings_changed":
        request["chat_template_kwargs"]["persona"] = words(rng, 8)
    elif cause == "system_changed":
        system = request["messages"][0]
        system["content"] = system["content"].replace("09:00", "09:01")
        return 0
    elif cause == "message_changed":
        position = rng.randrange(1, 4)
        message = request["messages"][position]
        message["content"] = "Well, " + message["content"]
        return position
    return None


def plant_misses(kind, folder, rounds):
    """Gives each planted cause with the receipt of its request."""
    rng = random.Random(7)
    planted = []

    def expect(cause, conversation, message=None):
        receipt = conversation.go_on()
        planted.append((cause, receipt))
        cache = receipt["cache"]
        if cache["cause"] == cause:
            assert (cache["previous"], cache["message"]) == (conversation.previous["id"], message)
        if cache["cause"] == cause != "hit":
            # A hit would have had the previous prompt, to within a block and the answer's opening.
            reusable = conversation.previous["tokens"]["input"] - receipt["tokens"]["cached_input"]
            assert reusable - 48 <= cache["lost_tokens"] <= reusable
            assert 0 < cache["lost_ms"] <= receipt["latency"]["total_ms"]

    with (
        start(kind, folder / "engine", slots=1) as engine,
        start("llama.cpp", folder / "other") as other,
        serving(folder / "gateway", engine, other) as gateway,
    ):
        gateway.admin("upstreams/engine-1/drain", "POST")
        changes = ["tools_changed", "system_changed", "message_changed", "settings_changed"]
        for cause in changes * rounds:
            conversation = Conversation(gateway, rng)
            planted.append(("first_turn", conversation.last))
            expect("hit", conversation)
            expect(cause, conversation, change(conversation.request, cause, rng))
            expect("hit", conversation)

        waiting = [Conversation(gateway, rng) for _ in range(rounds)]
        for _ in range(1 if kind == "llama.cpp" else 4):
            filler = [{"role": "user", "content": words(rng, 600)}]
            gateway.client.generate(messages=filler, max_tokens=1)
        for conversation in waiting:
            expect("evicted", conversation)

        engine.kill()
        with start(kind, folder / "restarted", engine.port, slots=1):
            for conversation in waiting:
                expect("engine_restarted", conversation)
                expect("hit", conversation)

            gateway.admin("upstreams/engine-1/resume", "POST")
            gateway.admin("upstreams/engine-0/drain", "POST")
            waiting = [Conversation(gateway, rng) for _ in range(rounds)]
            gateway.admin("upstreams/engine-0/resume", "POST")
            gateway.admin("upstreams/engine-1/drain", "POST")
            for conversation in waiting:
                expect("moved", conversation)
    return planted


@pytest.mark.parametrize(
    ("kind", "rounds"), [("llama.cpp", 1), *(pytest.param(it, 3, marks=SLOW) for it in KINDS)]
)
def test_planted_misses_are_named_and_no_hit_is_called_one(kind, rounds, tmp_path):
    planted = plant_misses(kind, tmp_path, rounds)
    wrong = [
        (cause, receipt["cache"], receipt["tokens"])
        for cause, receipt in planted
        if receipt["cache"]["cause"] != cause
    ]
    misses = [cause for cause, _ in planted if cause not in ("hit", "first_turn")]
    print(f"{kind}: {len(misses)} misses among {len(planted)} requests, {len(wrong)} named wrongly")
    assert not [it for it in wrong if it[0] in ("hit", "first_turn")]
    assert len(wrong) <= 0.05 * len(misses), wrong


class LiveStream(threading.Thread):
    """Reads a stream until it is told to stop, and notes when each token came."""

    def __init__(self, gateway, rng):
        super().__init__()
        messages = [{"role": "user", "content": words(rng, 4)}]
        self.response = gateway.client.start(
            messages=messages, max_tokens=1500, stream=True, **ENDLESS
        )
        self.id = self.response.headers["x-tacho-request-id"]
        self.times, self.is_done = [], False
        self.start()

    def run(self):
        with self.response.parse() as stream:
            for _ in stream:
                self.times.append(time.monotonic())
                if self.is_done:
                    break

    def wait_for_tokens(self, gateway, count):
        wanted = len(self.times) + count
        gateway.wait_for("more tokens", lambda: len(self.times) >= wanted)

    def finish(self, gateway):
        self.is_done = True
        self.join()
        path = f"requests/{self.id}/explanation"
        gateway.wait_for("its receipt", lambda: gateway.admin(path)["state"] == "ended")
        return gateway.receipt(self.id)["stalls"], gateway.admin(path)["stalled_by"]


@pytest.mark.parametrize("kind", ENGINES)
def test_planted_stalls_are_traced_to_their_prefills(kind, tmp_path):
    rng = random.Random(11)
    results = []
    with start(kind, tmp_path / "engine") as engine, serving(tmp_path / "g", engine) as gateway:
        for _ in range(10):
            streams = [LiveStream(gateway, rng) for _ in range(2)]
            for stream in streams:
                stream.wait_for_tokens(gateway, 12)
            began = time.monotonic()
            cold = [{"role": "user", "content": words(rng, rng.randrange(500, 900))}]
            culprit = gateway.client.generate(messages=cold, max_tokens=rng.choice([1, 4]))
            ended = time.monotonic()
            # A short request is beside the streams too, and holds nobody up.
            short = gateway.client.generate(prompt="Hello", max_tokens=2)
            for stream in streams:
                stream.wait_for_tokens(gateway, 8)

            stalled_ms = 0
            for stream in streams:
                stalls, causes = stream.finish(gateway)
                # By the client's clock: the time beyond its usual gap, while the prompt was there.
                pairs = list(zip(stream.times, stream.times[1:], strict=False))
                gaps = sorted(end - start for start, end in pairs)
                usual = gaps[len(gaps) // 2]
                during = [end - start for start, end in pairs if end > began and start < ended]
                seen_ms = 1000 * sum(gap - usual for gap in during if gap > 3 * usual)
                is_named = bool(causes) and causes[0]["request"] == culprit.request_id
                is_right = is_named and causes[0]["ms"] == pytest.approx(seen_ms, rel=0.15)
                results.append((is_right, seen_ms, stalls, causes))
                assert short.request_id not in [cause["request"] for cause in causes]
                stalled_ms += causes[0]["ms"] if is_named else 0
            caused_ms = gateway.receipt(culprit.request_id)["stalls"]["caused_ms"]
            assert caused_ms == pytest.approx(stalled_ms, rel=0.15)
    wrong = [result for result in results if not result[0]]
    print(f"{kind}: {len(results)} stalls, {len(wrong)} traced wrongly")
    assert len(wrong) <= 0.05 * len(results), wrong


@SLOW
def test_a_frozen_engine_is_no_neighbours_fault(tmp_path):
    rng = random.Random(3)
    with (
        start("llama.cpp", tmp_path / "engine") as engine,
        serving(tmp_path / "g", engine) as gateway,
        ThreadPoolExecutor() as pool,
    ):
        stream = LiveStream(gateway, rng)
        stream.wait_for_tokens(gateway, 12)
        engine.send(signal.SIGSTOP)
        waiting = pool.submit(gateway.client.generate, prompt="Hello", max_tokens=1)
        time.sleep(1.5)
        engine.send(signal.SIGCONT)
        assert gateway.receipt(waiting.result().request_id)["stalls"]["caused_ms"] == 0
        stream.wait_for_tokens(gateway, 8)
        stalls, causes = stream.finish(gateway)
    assert (stalls["ms"], causes) == (0, [])
    assert stalls["unexplained_ms"] > 1400


LEVELS = [1, 2, 3, 4, 6, 8]


def sweep(engine, *flags):
    command = [TACHO, "bench", "--url", engine.url, "--prompt-words", "8", "--max-tokens", "16"]
    return json.loads(run([*command, "--json", *flags], patience_s=600))


@pytest.mark.parametrize("kind", ENGINES)
def test_the_advised_concurrency_is_within_a_step_of_a_sweeps(kind, tmp_path):
    rng = random.Random(5)
    with start(kind, tmp_path / "engine", slots=8) as engine:
        # The objective follows this machine's speed, so that it breaks among the levels.
        probe = sweep(engine, "--concurrency", "3,6", "--rounds", "4")["data"]
        ttft_ms = 20 * probe[1]["ttft_ms"]["p50"]
        itl_ms = sum(level["itl_ms"]["p50"] for level in probe) / 2
        levels = ",".join(map(str, LEVELS))
        objective = ["--ttft-ms", str(ttft_ms), "--itl-ms", str(itl_ms)]
        swept = sweep(engine, "--concurrency", levels, "--rounds", "7", *objective)

        slo = f"slo = {{ ttft_ms = {ttft_ms}, itl_ms = {itl_ms} }}"
        with serving(tmp_path / "g", engine, upstream="hourly_cost = 2", model=slo) as gateway:

            def ask(prompt):
                messages = [{"role": "user", "content": prompt}]
                gateway.client.generate(messages=messages, max_tokens=16, **ENDLESS)

            for level in LEVELS:
                with ThreadPoolExecutor(level) as pool:
                    list(pool.map(ask, [words(rng, 20) for _ in range(24 + 4 * level)]))
            (capacity,) = gateway.admin("capacity")["data"]
            (costs,) = gateway.admin("costs")["data"]

    advised, found = capacity["concurrency"], swept["holds_at"]
    print(f"{kind}: {advised} advised, {found} by a sweep")
    assert advised and found, (capacity, swept)
    steps = [sum(level <= it for level in LEVELS) for it in (advised, found)]
    assert abs(steps[0] - steps[1]) <= 1, (capacity, swept)

    # The sweep came before the gateway, so none of the period's traffic went round it.
    assert sum(Decimal(row["cost"]) for row in costs["rows"]) == Decimal(costs["cost"])
    full_use = costs["at_full_use"]
    assert full_use["concurrency"] > 1
    assert Decimal(full_use["per_million"]["output"]) < Decimal(costs["per_million"]["output"])


@SLOW
def test_traffic_that_goes_round_the_gateway_makes_costs_and_capacity_unknown(tmp_path):
    slo = 'slo = { ttft_ms = 1000 }\n[telemetry]\nscrape_interval = "200ms"'
    with (
        start("llama.cpp", tmp_path / "engine") as engine,
        serving(tmp_path / "g", engine, upstream="hourly_cost = 2", model=slo) as gateway,
    ):
        gateway.client.generate(prompt="Once", max_tokens=300, **ENDLESS)
        assert gateway.admin("costs")["data"][0]["rows"][0]["name"] == "default"
        engine.client.generate(prompt="Once", max_tokens=600, **ENDLESS)

        def reason():
            unknown = gateway.admin("capacity")["data"][0]["unknown"]
            return unknown if "round the gateway" in unknown else None

        assert gateway.wait_for("the engine's count", reason)
        (costs,) = gateway.admin("costs")["data"]
    assert [row["kind"] for row in costs["rows"]] == ["unknown"]
    assert (costs["per_million"], costs["rows"][0]["cost"]) == (None, costs["cost"])
