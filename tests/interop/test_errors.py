"""What goes wrong reaches the app as the SDK's own exception, never as a tidy success."""

from itertools import islice

import openai
import pytest

from harness.calls import Client
from harness.engines import CONTEXT_TOKENS
from harness.gateway import Gateway
from harness.requests import CHAT, STORY, ask

either_mode = pytest.mark.parametrize("stream", [False, True], ids=["blocking", "stream"])


@either_mode
def test_bad_key(llama, llama_gateway, stream):
    with pytest.raises(openai.AuthenticationError) as caught:
        Client(llama_gateway.base_url, "not-a-key", llama.model).generate(**CHAT, stream=stream)
    assert caught.value.code == "invalid_api_key"
    assert llama_gateway.receipts() == []


@either_mode
def test_unknown_model(gateway, stream):
    with pytest.raises(openai.NotFoundError, match="no-such-model") as caught:
        gateway.client.generate(**CHAT, model="no-such-model", stream=stream)
    assert caught.value.code == "model_not_found"
    assert gateway.receipts() == []


@either_mode
def test_context_overflow_is_the_engines_own_400(llama, llama_gateway, stream):
    call = {**ask("word " * 2 * CONTEXT_TOKENS), "stream": stream}
    with pytest.raises(openai.BadRequestError) as direct:
        llama.client.generate(**call)
    with pytest.raises(openai.BadRequestError) as relayed:
        llama_gateway.client.generate(**call)

    assert relayed.value.type == "exceed_context_size_error"
    assert relayed.value.body == direct.value.body
    receipt = llama_gateway.receipt(relayed.value.response.headers["x-tacho-request-id"])
    assert (receipt["outcome"], receipt["status"]) == ("failed", 400)
    assert receipt["error"]["upstream_status"] == 400
    assert not receipt["tokens"]["input"]


def test_engine_killed_mid_stream(start_engine, tmp_path):
    with (
        start_engine(tmp_path / "engine") as engine,
        Gateway.before(engine, tmp_path / "gateway") as gateway,
    ):
        response = gateway.client.start(**STORY, max_tokens=1500, stream=True)
        chunks = response.parse()
        assert len(list(islice(chunks, 5))) == 5
        engine.kill()

        with pytest.raises(openai.APIError) as caught:
            list(chunks)
        assert caught.value.code == "upstream_stream_cut"
        receipt = gateway.receipt(response.headers["x-tacho-request-id"])
        assert (receipt["outcome"], receipt["error"]["code"]) == ("failed", "upstream_stream_cut")
        assert receipt["tokens"]["output"] >= 4

        with pytest.raises(openai.InternalServerError) as caught:
            gateway.client.generate(**CHAT)
        assert caught.value.status_code == 502
