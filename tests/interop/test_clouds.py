"""Bedrock, Vertex and Azure, as stand-ins on loopback. botocore and Anthropic's SDK are the judges.

No real cloud is called. Each SDK is given its credentials, so that it looks for none.
"""

import base64
import json
import re
import time
from urllib.parse import quote, unquote

import anthropic
import httpx2
import openai
import pytest
from botocore.auth import SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials
from botocore.eventstream import EventStreamBuffer

from harness.clouds import (
    IDENTITY_HEADER,
    INPUT_TOKENS,
    OUTPUT_TOKENS,
    SECRET,
    WORDS,
    Cloud,
    TokenServices,
    claude_events,
    exception_frame,
    gateway_with,
    signing_key,
    token_in,
)
from harness.process import PATIENCE_S
from harness.requests import STREAM_WITH_USAGE, ask
from harness.wire import CHAT, post

TEXT = "".join(WORDS)
REGION = "eu-west-1"
LOCATION = "/v1/projects/p/locations/l"
ARN = f"arn:aws:bedrock:{REGION}:111122223333:inference-profile/eu.anthropic.claude-haiku-4-5-v1:0"
PATIENT = {"max_retries": 0, "timeout": PATIENCE_S}
QUESTION = {**ask("Say hello to the 🦩."), "system": "Be brief."}
MESSAGE = {**QUESTION, "max_tokens": 64}

UPSTREAMS = {
    "bedrock": f'url = "{{url}}"\nauth = "aws"\nregion = "{REGION}"',
    "vertex": f'url = "{{url}}{LOCATION}"\nauth = "google"',
    "azure": 'url = "{url}/openai/v1"\nauth = "azure"',
}
CHAT_PATHS = {
    "bedrock": "/openai/v1/chat/completions",
    "vertex": f"{LOCATION}/endpoints/openapi/chat/completions",
    "azure": "/openai/v1/chat/completions",
}
CLAUDES = {
    "bedrock": "anthropic.claude-haiku-4-5-20251001-v1:0",
    "vertex": "claude-haiku-4-5@20251001",
    "azure": "claude-haiku-4-5",
}

every_cloud = pytest.mark.parametrize("kind", UPSTREAMS)
either_mode = pytest.mark.parametrize("stream", [False, True], ids=["blocking", "stream"])


@pytest.fixture
def cloud():
    with Cloud() as it:
        yield it


@pytest.fixture
def tokens():
    with TokenServices() as it:
        yield it


@pytest.fixture
def start(cloud, tokens, tmp_path):
    """Starts a gateway with the models `chat` and `claude`. Its log may hold no secret."""
    started = []

    def start(kind, claude=None, keys="", spare=None, **variables):
        config = f"""
            [[upstreams]]
            name = "cloud"
            kind = "{kind}"
            {UPSTREAMS[kind].format(url=cloud.url)}
            {keys}
            [[models]]
            name = "claude"
            upstreams = ["cloud"]
            upstream_model = "{claude or CLAUDES[kind]}"
            [[models]]
            name = "chat"
            upstreams = ["cloud"]
            upstream_model = "open-model"
            """
        if spare:
            config += f"""fallbacks = ["spare"]
                [[models]]
                name = "spare"
                upstreams = ["spare"]
                [[upstreams]]
                name = "spare"
                kind = "compatible"
                url = "{spare.url}"
                """
        started.append(gateway_with(tokens, config, tmp_path / "gateway", **variables))
        return started[-1]

    yield start
    for gateway in started:
        gateway.kill()
        assert SECRET not in gateway.output()


def sdk(gateway):
    url = gateway.base_url.removesuffix("/v1")
    return anthropic.Anthropic(base_url=url, api_key=gateway.key, **PATIENT)


def clouds_own_sdk(kind, cloud):
    if kind == "bedrock":
        place = {"base_url": cloud.url, "aws_region": REGION}
        return anthropic.AnthropicBedrock(api_key="given", **place, **PATIENT)
    place = {"base_url": f"{cloud.url}/v1", "project_id": "p", "region": "l"}
    return anthropic.AnthropicVertex(access_token="given", **place, **PATIENT)


def send(route, stream, **request):
    if not stream:
        return route.create(**request)
    with route.stream(**request) as events:
        return events.get_final_message()


def assert_signed(call, secret_key=None):
    """botocore signs what arrived, and must come to the same signature."""
    pattern = r"AWS4-HMAC-SHA256 Credential=(\w+)/(\S+), ?SignedHeaders=(\S+), ?Signature=(\w+)"
    key_id, scope, names, signature = re.fullmatch(pattern, call.headers["authorization"]).groups()
    token = call.headers.get("x-amz-security-token")
    signer = SigV4Auth(
        Credentials(key_id, secret_key or signing_key(token), token), "bedrock", REGION
    )
    signed = {name: call.headers[name] for name in names.split(";")}
    url = f"http://{call.headers['host']}{call.path}"
    request = AWSRequest("POST", url, signed, call.body)
    request.context["timestamp"] = call.headers["x-amz-date"]

    assert {"host", *(it for it in call.headers if it.startswith("x-amz-"))} <= set(signed)
    assert scope == signer.credential_scope(request)
    to_sign = signer.string_to_sign(request, signer.canonical_request(request))
    assert signature == signer.signature(to_sign, request)


def assert_counted(receipt):
    counts = (receipt["tokens"]["input"], receipt["tokens"]["output"])
    assert (receipt["outcome"], counts) == ("ok", (INPUT_TOKENS, OUTPUT_TOKENS))


def test_botocore_reads_the_frames_that_the_stand_in_sends(cloud):
    cloud.frames.append(exception_frame("throttlingException", "Slow down."))
    buffer = EventStreamBuffer()
    buffer.add_data(httpx2.post(f"{cloud.url}/model/m/invoke-with-response-stream").content)

    *chunks, exception = buffer

    payloads = (json.loads(it.payload)["bytes"] for it in chunks)
    assert [json.loads(base64.b64decode(it)) for it in payloads] == claude_events()
    assert exception.headers[":exception-type"] == "throttlingException"


@every_cloud
def test_the_openai_shaped_route_gets_the_clouds_credentials(start, cloud, tokens, kind):
    gateway = start(kind)

    reply = gateway.client.generate(**ask("Hi"))

    assert reply.body["choices"][0]["message"]["content"] == TEXT
    assert_counted(gateway.receipt(reply.request_id))
    (call,), (asked,) = cloud.calls, tokens.calls
    assert (call.path, call.json()["model"]) == (CHAT_PATHS[kind], "open-model")
    assert token_in(call) in tokens.expiries
    assert gateway.key not in str(call)
    if kind == "bedrock":
        assert_signed(call)
    elif kind == "vertex":
        assert asked.headers["metadata-flavor"] == "Google"
    else:
        assert asked.headers["x-identity-header"] == IDENTITY_HEADER
        assert "resource=https://cognitiveservices.azure.com" in unquote(asked.path)


def test_static_keys_sign_with_no_session_token(start, cloud, tokens):
    gateway = start("bedrock", AWS_ACCESS_KEY_ID="AKIAEXAMPLE", AWS_SECRET_ACCESS_KEY=SECRET)

    gateway.client.generate(**ask("Hi"))

    assert_signed(cloud.calls[0], SECRET)
    assert tokens.calls == []


@pytest.mark.parametrize("model", [CLAUDES["bedrock"], ARN], ids=["id", "arn"])
def test_botocore_verifies_each_call_of_claude(start, cloud, model):
    client = sdk(start("bedrock", model, "stream_blocking = false"))

    for stream in (False, True):
        send(client.messages, stream, model="claude", **MESSAGE)
    client.messages.count_tokens(model="claude", **QUESTION)

    actions = ("invoke", "invoke-with-response-stream", "count-tokens")
    paths = [f"/model/{quote(model, safe='')}/{it}" for it in actions]
    assert [call.path for call in cloud.calls] == paths
    for call in cloud.calls:
        assert_signed(call)


@every_cloud
def test_claude_answers_in_messages_and_in_chat(start, cloud, kind):
    gateway = start(kind)

    messages = [send(sdk(gateway).messages, it, model="claude", **MESSAGE) for it in (False, True)]
    whole = gateway.client.generate(model="claude", **ask("Hi"))
    chunks = gateway.client.generate(model="claude", **ask("Hi"), **STREAM_WITH_USAGE)

    for message in messages:
        assert (message.content[0].text, message.stop_reason) == (TEXT, "end_turn")
        assert message.usage.output_tokens == OUTPUT_TOKENS
    assert whole.body["choices"][0]["message"]["content"] == TEXT
    deltas = (choice["delta"] for it in chunks.documents for choice in it["choices"])
    assert "".join(it.get("content") or "" for it in deltas) == TEXT
    assert chunks.last("usage") == whole.body["usage"]
    assert len(gateway.receipts()) == 4
    for receipt in gateway.receipts():
        assert_counted(receipt)
    assert not any("/chat/" in call.path for call in cloud.calls)


@pytest.mark.parametrize(
    ("kind", "model"),
    [("bedrock", CLAUDES["bedrock"]), ("bedrock", ARN), ("vertex", CLAUDES["vertex"])],
    ids=["bedrock", "arn", "vertex"],
)
def test_the_cloud_gets_what_anthropics_own_client_would_send(start, cloud, kind, model):
    def calls_of(client, name):
        cloud.calls.clear()
        for stream in (False, True):
            send(client.messages, stream, model=name, **MESSAGE)
        send(client.beta.messages, True, model=name, betas=[beta], **MESSAGE)
        assert client.messages.count_tokens(model=name, **QUESTION).input_tokens == INPUT_TOKENS
        return [essence(call) for call in cloud.calls]

    def essence(call):
        body = call.json()
        if "input" in body:
            body = json.loads(base64.b64decode(body["input"]["invokeModel"]["body"]))
            # A count needs a cap, and any will do.
            assert body.pop("max_tokens") > 0
        # The SDK leaves a colon as it is, and botocore escapes it.
        segments = [unquote(it) for it in call.path.split("/")]
        return segments, call.headers.get("anthropic-beta"), body

    beta = "interleaved-thinking-2025-05-14"
    gateway = start(kind, model, "stream_blocking = false")

    assert calls_of(sdk(gateway), "claude") == calls_of(clouds_own_sdk(kind, cloud), model)


def test_an_exception_before_any_output_is_a_status(start, cloud):
    cloud.frames = [exception_frame("validationException", "The prompt is malformed.")]
    gateway = start("bedrock")

    with pytest.raises(anthropic.BadRequestError, match="The prompt is malformed"):
        send(sdk(gateway).messages, True, model="claude", **MESSAGE)


@either_mode
def test_bedrocks_refusal_keeps_its_words_and_loses_the_secret(start, cloud, stream):
    cloud.refusal = 400
    gateway = start("bedrock")

    with pytest.raises(anthropic.BadRequestError, match="The token") as raised:
        send(sdk(gateway).messages, stream, model="claude", **MESSAGE)

    assert raised.value.body["error"]["type"] == "invalid_request_error"
    assert SECRET not in raised.value.response.text


@either_mode
@pytest.mark.parametrize("fault", ["exception", "cut", "checksum"])
def test_a_stream_that_breaks_is_an_error_and_is_not_free(start, cloud, fault, stream):
    *begun, following = cloud.frames[:4]
    last = {
        "exception": exception_frame("modelStreamErrorException", "The model stopped."),
        "cut": following[:-9],
        "checksum": following[:-1] + bytes([following[-1] ^ 1]),
    }
    cloud.frames = [*begun, last[fault]]
    gateway = start("bedrock")

    with pytest.raises(anthropic.APIStatusError):
        send(sdk(gateway).messages, stream, model="claude", **MESSAGE)

    receipt = gateway.wait_for_only_receipt()
    assert receipt["outcome"] == "failed"
    if stream:
        assert receipt["tokens"]["input"] == INPUT_TOKENS


@every_cloud
def test_credentials_are_renewed_before_they_expire(start, cloud, tokens, kind):
    tokens.lifetime_s = 3
    gateway = start(kind)

    def token_of_a_call():
        sent_at = time.time()
        gateway.client.generate(**ask("Hi"))
        token = token_in(cloud.calls[-1])
        assert tokens.expiries[token] + 1 > sent_at
        return token

    first = token_of_a_call()
    gateway.wait_for("new credentials", lambda: token_of_a_call() != first)

    if kind == "bedrock":
        assert_signed(cloud.calls[-1])


@every_cloud
@pytest.mark.parametrize("fault", ["unavailable", "expired", "refused"])
def test_without_good_credentials_a_request_fails_over(start, cloud, tokens, scripted, kind, fault):
    tokens.is_down = fault == "unavailable"
    tokens.lifetime_s = 0 if fault == "expired" else 3600
    cloud.refusal = 403 if kind == "bedrock" else 401
    gateway = start(kind, spare=scripted)

    reply = gateway.client.generate(**ask("Hi"))
    with pytest.raises(openai.APIStatusError) as alone:
        gateway.client.generate(model="claude", **ask("Hi"))

    receipt = gateway.receipt(reply.request_id)
    failed, served = receipt["attempts"]
    assert (failed["upstream"], failed["error"]) == ("cloud", "upstream_account_error")
    assert (served["upstream"], receipt["outcome"]) == ("spare", "ok")
    assert alone.value.status_code >= 500
    last_error = gateway.upstreams()["cloud"]["last_error"]
    assert last_error["code"] == "upstream_account_error"
    assert ("403" if fault == "unavailable" else "expired") in last_error["message"]
    assert bool(cloud.calls) == (fault == "refused")
    assert SECRET not in f"{reply} {alone.value.response.text} {last_error} {gateway.receipts()}"


def test_a_token_service_that_comes_back_is_used(start, tokens):
    def status():
        return post(gateway.base_url, gateway.key, CHAT, {"model": "chat", **ask("Hi")}).status

    tokens.is_down = True
    gateway = start("bedrock")
    assert status() == 502

    tokens.is_down = False

    gateway.wait_for("an answer", lambda: status() == 200, 20)
