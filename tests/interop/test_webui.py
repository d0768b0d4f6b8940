"""Open WebUI reaches Tacho with one key, for chat and voice, and each person has a cap."""

from decimal import Decimal

import pytest

from harness.engines import LlamaCpp
from harness.gateway import Gateway, upstreams_config
from harness.speech import (
    SCRIPT,
    Canned,
    WhisperCpp,
    billed_seconds,
    decoded_seconds,
    piped,
    saved,
    whisper_config,
    words,
)
from harness.webui import OLLAMA_PREFIX, OpenWebUi, Person

pytestmark = pytest.mark.full(part="webui")

# A reply of eight tokens costs 0.008, so the cap is that of two.
COUNT = "Count from one to fifty."
TOKENS = 8
CAP = "0.016"

WEBM = "-c:a libopus -live 1 -f webm"

CONFIG = """
    [[upstreams]]
    name = "voice"
    url = "{voice}"

    [[models]]
    name = "voice"
    upstreams = ["voice"]
    price = {{ character = 15 }}

    [[models]]
    name = "smol"
    upstreams = ["llama"]
    price = {{ input = 0, output = 1000 }}

    [attribution]
    user_headers = ["x-openwebui-user-email"]
    session_headers = ["x-openwebui-chat-id"]
"""

CONNECTIONS = pytest.mark.parametrize(
    ("model", "route"),
    [("smol", "/v1/chat/completions"), (f"{OLLAMA_PREFIX}.smol", "/api/chat")],
    ids=["openai", "ollama"],
)


@pytest.fixture(scope="module")
def voice():
    with Canned(saved("-f mp3")) as it:
        yield it


@pytest.fixture(scope="module")
def gateway(voice, tmp_path_factory):
    folder = tmp_path_factory.mktemp("webui-gateway")
    with (
        # Open WebUI sends 5,000 tokens of tools with a chat. The model's own template drops them.
        LlamaCpp(folder / "llama") as llama,
        WhisperCpp(folder / "whisper", "--convert") as whisper,
    ):
        config = upstreams_config(llama=llama) + whisper_config(whisper.url)
        with Gateway.configured(config + CONFIG.format(voice=voice.url), folder / "tacho") as it:
            it.limit({"per_end_user": {"budgets": [{"cost": CAP, "per": "total"}]}})
            yield it


@pytest.fixture(scope="module")
def webui(gateway, tmp_path_factory):
    with OpenWebUi(tmp_path_factory.mktemp("webui"), gateway) as it:
        it.open_to_all()
        yield it


@pytest.fixture
def ann(webui):
    return Person(webui, "ann")


@pytest.fixture
def bob(webui):
    return Person(webui, "bob")


def receipts_of(person, gateway):
    return [it for it in gateway.receipts() if it["end_user"] == person.email]


def use_up_cap(person, model):
    for _ in range(2):
        assert "error" not in person.chat(model, COUNT, max_tokens=TOKENS)


def words_of_refusal(person):
    return (
        f"The tenant's total budget of {CAP} in cost for the end user '{person.email}' "
        f"has {CAP} spent and 0.00 held, and never resets."
    )


def test_both_connections_list_the_model(ann):
    owners = {model["id"]: model["owned_by"] for model in ann.get("/api/models")["data"]}
    assert (owners["smol"], owners[f"{OLLAMA_PREFIX}.smol"]) == ("openai", "ollama")


@CONNECTIONS
def test_a_chat_is_on_the_receipt_of_its_person(gateway, ann, bob, model, route):
    for person in (ann, bob):
        reply = person.chat(model, "What is the capital of France?")
        assert "error" not in reply
        assert "Paris" in reply["content"]
        (receipt,) = receipts_of(person, gateway)
        assert (receipt["route"], receipt["outcome"]) == (route, "ok")
        assert receipt["session"] == reply["chat_id"]
        assert Decimal(receipt["cost"]) == receipt["tokens"]["output"] * Decimal("0.001")


def test_voice_input(gateway, ann):
    recording = piped(WEBM)
    transcript = ann.dictate(recording).raise_for_status().json()
    assert words(transcript["text"]) == words(SCRIPT.read_text())
    (receipt,) = receipts_of(ann, gateway)
    assert billed_seconds(receipt) == pytest.approx(decoded_seconds(recording), rel=0.01)


def test_speech_output(gateway, voice, bob):
    text = "Grüße aus Köln."
    assert bob.listen(text).raise_for_status().content == voice.sound
    (receipt,) = receipts_of(bob, gateway)
    assert [(it["unit"], it["quantity"]) for it in receipt["lines"]] == [("character", len(text))]
    assert Decimal(receipt["cost"]) == len(text) * Decimal("0.000015")


@CONNECTIONS
def test_one_person_uses_up_their_cap_and_the_other_is_served(gateway, ann, bob, model, route):
    use_up_cap(ann, model)
    refusal = ann.chat(model, COUNT, max_tokens=TOKENS)
    assert refusal["content"] == ""
    assert refusal["error"]["content"].endswith(words_of_refusal(ann))
    assert sum(Decimal(it["cost"]) for it in receipts_of(ann, gateway)) == Decimal(CAP)

    assert bob.chat(model, COUNT, max_tokens=TOKENS)["content"]
    assert bob.dictate(piped(WEBM)).is_success
    served = [(it["route"], it["outcome"]) for it in receipts_of(bob, gateway)]
    assert served == [("/v1/audio/transcriptions", "ok"), (route, "ok")]


def test_the_cap_holds_for_voice_too(gateway, ann):
    use_up_cap(ann, "smol")
    assert ann.listen("Good morning.").status_code == 429
    shown = ann.dictate(piped(WEBM)).json()["detail"]
    assert sum(Decimal(it["cost"]) for it in receipts_of(ann, gateway)) == Decimal(CAP)
    assert shown.endswith(words_of_refusal(ann))
    # A recording has none of these.
    assert not {"tokens", "searches", "tools"} & set(words(shown)), shown
