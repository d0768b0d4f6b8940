"""Fill-in-the-middle, tokenising and Cohere's rerank, each in its own clients' form."""

import cohere
import httpx2
import pytest
from mistralai.client import Mistral
from ollama import Client as OllamaClient

from harness.engines import BUILTIN_MODEL, Builtin, LlamaCpp
from harness.gateway import Gateway, upstreams_config
from harness.process import PATIENCE_S
from harness.requests import STREAM_WITH_USAGE
from harness.wire import post

# SmolLM2 has no tokens for this, so three of its other special ones stand in.
FIM_TOKENS = ",".join(
    f"tokenizer.ggml.fim_{name}_token_id=int:{number}"
    for name, number in {"pre": 3, "suf": 4, "mid": 5}.items()
)
PREFIX, SUFFIX = "def add(a, b):\n    return ", "\n\nprint(add(1, 2))\n"
GAP = {"input_prefix": PREFIX, "input_suffix": SUFFIX}
INFILL = {**GAP, "n_predict": 8, "temperature": 0}
EXTRA = [{"filename": "maths.py", "text": "def subtract(a, b):\n    return a - b\n"}]
ENDING = ("stop", "stop_type", "stopping_word", "truncated", "tokens_evaluated", "tokens_predicted")
TIMINGS = [
    f"timings/{phase}_{figure}"
    for phase in ("prompt", "predicted")
    for figure in ("n", "ms", "per_token_ms", "per_second")
]
TEXT = "Hello, 薔薇 🦩!<|im_end|>"

either_mode = pytest.mark.parametrize("stream", [False, True], ids=["blocking", "stream"])


@pytest.fixture(scope="module")
def coder(tmp_path_factory):
    """It keeps no cache unless it is asked to, since that changes the rounding in its logits."""
    flags = ("--override-kv", FIM_TOKENS, "--no-cache-prompt")
    with LlamaCpp(tmp_path_factory.mktemp("coder"), *flags) as it:
        yield it


@pytest.fixture(scope="module")
def filled(coder):
    """The engine's own text for the gap, and its counts."""
    (reply,) = post(coder.url, "unused", "/infill", INFILL).documents
    assert reply["content"]
    return reply["content"], reply["tokens_evaluated"], reply["tokens_predicted"]


@pytest.fixture
def gateway(coder, tmp_path):
    with Gateway.before(coder, tmp_path / "gateway") as it:
        yield it


def root(gateway):
    return gateway.base_url.removesuffix("/v1")


def both_ways(engine, gateway, route, body):
    replies = [post(url, gateway.key, route, body) for url in (engine.url, root(gateway))]
    assert [it.status for it in replies] == [200, 200], replies
    return replies


def charged(gateway):
    receipt = gateway.receipts()[0]
    assert receipt["outcome"] == "ok"
    return receipt["route"], receipt["tokens"]["input"], receipt["tokens"]["output"]


@either_mode
@pytest.mark.parametrize(
    "more",
    [{}, {"model": "smol", "input_extra": EXTRA, "prompt": "a"}, {"stop": ["("], "n_predict": 24}],
    ids=["no model", "extra", "stop"],
)
def test_infill_says_what_llama_cpp_says(coder, gateway, more, stream):
    def essence(reply):
        last = reply.documents[-1]
        return "".join(it["content"] for it in reply.documents), {it: last[it] for it in ENDING}

    direct, relayed = both_ways(coder, gateway, "/infill", {**INFILL, **more, "stream": stream})

    assert relayed.is_streamed == stream
    assert essence(relayed) == essence(direct)
    last = direct.documents[-1]
    assert charged(gateway) == ("/infill", last["tokens_evaluated"], last["tokens_predicted"])


def test_llama_vims_request_for_a_suggestion(coder, gateway):
    body = {
        **{"id_slot": 0, "input_prefix": "def add(a, b):\n", "prompt": "    return "},
        **{"input_suffix": SUFFIX, "input_extra": [{**EXTRA[0], "time": [1, 2]}]},
        **{"n_predict": 8, "stop": [], "n_indent": 4, "top_k": 1, "top_p": 0.9},
        **{"samplers": ["top_k", "top_p", "infill"], "stream": False, "cache_prompt": False},
        **{"t_max_prompt_ms": 500, "t_max_predict_ms": 60_000},
        "response_fields": ["content", *TIMINGS, "truncated", "tokens_cached"],
    }

    direct, relayed = (it.documents[0] for it in both_ways(coder, gateway, "/infill", body))

    assert set(relayed) == set(direct)
    steady = [it for it in direct if not it.endswith(("_ms", "_per_second"))]
    assert {it: relayed[it] for it in steady} == {it: direct[it] for it in steady}


def test_llama_vims_request_to_warm_the_cache(coder, gateway):
    body = {
        **{"id_slot": 0, "input_prefix": "", "input_suffix": "", "prompt": ""},
        **{"input_extra": EXTRA, "n_predict": 0, "temperature": 0.0, "samplers": []},
        **{"stream": False, "cache_prompt": True, "t_max_prompt_ms": 1, "t_max_predict_ms": 1},
    }
    (whole,) = post(coder.url, "unused", "/infill", body).documents

    direct, relayed = both_ways(coder, gateway, "/infill", {**body, "response_fields": [""]})

    assert relayed.documents == direct.documents
    assert charged(gateway) == ("/infill", whole["tokens_evaluated"], whole["tokens_predicted"])


@either_mode
def test_a_completion_with_a_suffix(gateway, filled, stream):
    mode = STREAM_WITH_USAGE if stream else {}

    reply = gateway.client.generate(prompt=PREFIX, suffix=SUFFIX, max_tokens=8, **mode)

    choices = [choice for it in reply.documents for choice in it["choices"]]
    text, usage = "".join(it["text"] for it in choices), reply.last("usage")
    assert (text, usage["prompt_tokens"], usage["completion_tokens"]) == filled
    assert [it["finish_reason"] for it in choices if it.get("finish_reason")] == ["length"]
    assert {it["object"] for it in reply.documents} == {"text_completion"}
    assert charged(gateway) == ("/v1/completions", *filled[1:])


@either_mode
def test_mistrals_sdk(gateway, filled, stream, monkeypatch):
    monkeypatch.delenv("MISTRAL_SDK_TELEMETRY", raising=False)
    fim = Mistral(api_key=gateway.key, server_url=root(gateway), timeout_ms=PATIENCE_S * 1000).fim
    request = {"model": "smol", "prompt": PREFIX, "suffix": SUFFIX}

    if stream:
        *_, last = chunks = [it.data for it in fim.stream(**request, max_tokens=8, temperature=0)]
        text = "".join(it.choices[0].delta.content for it in chunks)
    else:
        last = fim.complete(**request, max_tokens=8, temperature=0)
        text = last.choices[0].message.content

    assert (text, last.usage.prompt_tokens, last.usage.completion_tokens) == filled
    assert last.choices[0].finish_reason == "length"
    assert charged(gateway) == ("/v1/fim/completions", *filled[1:])


def test_ollamas_generate_with_a_suffix(gateway, filled):
    client = OllamaClient(root(gateway), headers={"authorization": f"Bearer {gateway.key}"})

    reply = client.generate("smol", PREFIX, SUFFIX, options={"temperature": 0, "num_predict": 8})

    assert (reply.response, reply.prompt_eval_count, reply.eval_count) == filled


def test_a_model_that_cannot_fill_is_the_clients_error(llama, llama_gateway):
    reply = post(root(llama_gateway), llama_gateway.key, "/infill", INFILL)

    assert reply.status == 400, reply
    assert "infill" in reply.error()["message"].lower()


def test_a_template_lets_the_builtin_engine_fill(tmp_path):
    models = """
        [[models]]
        name = "smol"
        upstreams = ["engine"]
        fim_template = "{suffix}# The function:\\n{prefix}"
        [[models]]
        name = "plain"
        upstreams = ["engine"]"""
    with (
        Builtin(tmp_path / "engine", BUILTIN_MODEL) as engine,
        Gateway.configured(upstreams_config(engine=engine) + models, tmp_path / "gateway") as it,
    ):
        direct = engine.client.generate(prompt=f"{SUFFIX}# The function:\n{PREFIX}", max_tokens=8)
        relayed, refused = (
            post(root(it), it.key, "/infill", {**INFILL, "model": name})
            for name in ("smol", "plain")
        )

    (reply,) = relayed.documents
    assert reply["content"] == direct.body["choices"][0]["text"]
    assert reply["tokens_evaluated"] == direct.body["usage"]["prompt_tokens"]
    assert refused.status == 400 and "no tokens for fill" in refused.error()["message"]


@pytest.mark.parametrize("server", ["llama", "vllm", "sglang"])
def test_either_form_of_tokenize_gives_the_engines_tokens(request, tmp_path, server):
    engine = request.getfixturevalue(server)
    own = {"content": TEXT} if server == "llama" else {"model": "smol", "prompt": TEXT}
    (direct,) = post(engine.url, "unused", "/tokenize", own).documents

    with Gateway.before(engine, tmp_path / "gateway") as gateway:
        for body in ({"content": TEXT}, {"model": "smol", "prompt": TEXT}):
            reply = post(root(gateway), gateway.key, "/tokenize", body)
            assert reply.status == 200, reply
            (relayed,) = reply.documents
            assert relayed["tokens"] == direct["tokens"]
            assert relayed["count"] == len(direct["tokens"]) > 5
            assert {name: relayed[name] for name in direct} == direct


def test_coheres_sdk_reranks(tmp_path):
    documents = ["Bananas are yellow.", "Paris is the capital of France.", "Rome is in Italy."]
    call = {"model": "reranker", "query": "What is the capital of France?", "documents": documents}
    with (
        LlamaCpp(tmp_path / "engine", "--rerank", model="reranker") as engine,
        Gateway.before(engine, tmp_path / "gateway") as gateway,
    ):
        direct = httpx2.post(f"{engine.url}/v1/rerank", json=call, timeout=PATIENCE_S).json()
        relayed = cohere.ClientV2(gateway.key, base_url=root(gateway)).rerank(**call, top_n=2)
        receipt = gateway.receipt(relayed.id)

    best = direct["results"][:2]
    assert [it.index for it in relayed.results] == [it["index"] for it in best]
    scores = [it["relevance_score"] for it in best]
    assert [it.relevance_score for it in relayed.results] == pytest.approx(scores, abs=0.01)
    assert relayed.meta.tokens.input_tokens == direct["usage"]["prompt_tokens"]
    assert (receipt["route"], receipt["outcome"]) == ("/v2/rerank", "ok")
