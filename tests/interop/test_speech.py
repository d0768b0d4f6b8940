"""Transcription by whisper.cpp, and the seconds that Tacho measures in real encoders' files."""

import contextlib
import re

import openai
import pytest

from harness.browser import chromium
from harness.gateway import Gateway
from harness.speech import (
    RECORDING,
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

SPOKEN = words(SCRIPT.read_text())
WAV = ("words.wav", RECORDING.read_bytes())
# Detecting the language takes several times as long as the transcript.
ENGLISH = 'defaults = { language = "en" }'
VERBOSE = {"response_format": "verbose_json"}
VIDEO = "-f lavfi -i testsrc=duration=6:size=64x64:rate=10 -pix_fmt yuv420p"

RECORDERS = {"chromium.webm": "audio/webm;codecs=opus", "chromium.mp4": "audio/mp4"}
# Plays a file to one MediaRecorder of each kind, as a microphone would.
RECORD = """async ([file, kinds]) => {
    const context = new AudioContext();
    const buffer = await context.decodeAudioData(new Uint8Array(file).buffer);
    const source = new AudioBufferSourceNode(context, { buffer });
    const { stream } = source.connect(context.createMediaStreamDestination());
    const recordings = kinds.map(async (mimeType) => {
        const recorder = new MediaRecorder(stream, { mimeType });
        const pieces = [];
        recorder.ondataavailable = ({ data }) => pieces.push(data);
        source.addEventListener("ended", () => recorder.stop());
        recorder.start(500);
        await new Promise((resolve) => (recorder.onstop = resolve));
        return [...new Uint8Array(await new Blob(pieces).arrayBuffer())];
    });
    source.start();
    return Promise.all(recordings);
}"""


def wav_of_length_zero():
    sound = saved("-f wav")
    at = sound.index(b"data") + 4
    return sound[:at] + bytes(4) + sound[at + 4 :]


def wav_of_open_length():
    sound = piped("-f wav")
    assert b"data\xff\xff\xff\xff" in sound
    return sound


FILES = {
    "plain.wav": RECORDING.read_bytes,
    "open-length.wav": wav_of_open_length,
    "length-zero.wav": wav_of_length_zero,
    "24-bit.wav": lambda: saved("-ar 48000 -ac 2 -c:a pcm_s24le -f wav"),
    "float.wav": lambda: saved("-ar 44100 -c:a pcm_f32le -f wav"),
    "mu-law.wav": lambda: saved("-ar 8000 -c:a pcm_mulaw -f wav"),
    "plain.mp3": lambda: saved("-ar 44100 -id3v2_version 0 -f mp3"),
    "id3-vbr.mp3": lambda: saved("-ar 44100 -q:a 4 -metadata title=Words -write_id3v1 1 -f mp3"),
    "piped-vbr.mp3": lambda: piped("-ar 44100 -q:a 4 -f mp3"),
    "plain.flac": lambda: saved("-f flac"),
    "piped.flac": lambda: piped("-f flac"),
    "vorbis.ogg": lambda: saved("-ar 44100 -c:a libvorbis -f ogg"),
    "opus.ogg": lambda: saved("-c:a libopus -f ogg"),
    "plain.m4a": lambda: saved("-ar 44100 -c:a aac -f ipod"),
    "fragmented.mp4": lambda: piped(
        "-ar 48000 -c:a aac -movflags empty_moov+default_base_moof -frag_duration 1000000 -f mp4"
    ),
    "adts.aac": lambda: saved("-ar 44100 -c:a aac -f adts"),
    "plain.webm": lambda: saved("-c:a libopus -f webm"),
    "piped.webm": lambda: piped("-c:a libopus -live 1 -f webm"),
    # The picture outlasts the sound, and is not charged for.
    "video.mp4": lambda: saved(f"{VIDEO} -ar 48000 -c:v libx264 -c:a aac -f mp4"),
    "video.webm": lambda: saved(f"{VIDEO} -c:v libvpx -c:a libopus -f webm"),
}


@pytest.fixture(scope="module")
def whisper(tmp_path_factory):
    with WhisperCpp(tmp_path_factory.mktemp("whisper"), "--convert") as it:
        yield it


@pytest.fixture
def gateway(whisper, tmp_path):
    with Gateway.configured(whisper_config(whisper.url), tmp_path / "gateway") as it:
        yield it


@pytest.fixture
def fresh(tmp_path):
    """A gateway with a server of its own, which has no ffmpeg to convert with."""
    with (
        WhisperCpp(tmp_path / "whisper") as whisper,
        Gateway.configured(whisper_config(whisper.url) + ENGLISH, tmp_path / "gateway") as it,
    ):
        yield it


@pytest.fixture(scope="module")
def measurer(tmp_path_factory):
    """A gateway whose upstream takes any file, and gives no length of its own."""
    folder = tmp_path_factory.mktemp("measurer") / "gateway"
    with Canned() as upstream, Gateway.configured(whisper_config(upstream.url), folder) as it:
        yield it


@pytest.fixture(scope="module")
def recordings():
    with chromium() as browser:
        files = browser.new_page().evaluate(RECORD, [list(WAV[1]), list(RECORDERS.values())])
    return dict(zip(RECORDERS, map(bytes, files), strict=True))


def transcribe(gateway, file=WAV, route="transcriptions", **options):
    calls = getattr(gateway.client.sdk.audio, route).with_raw_response
    return calls.create(model="whisper", file=file, **options)


def check_receipt(gateway, response, sound=WAV[1]):
    receipt = gateway.receipt(response.headers["x-tacho-request-id"])
    billed, true = billed_seconds(receipt), decoded_seconds(sound)
    print(f"{billed} s billed for {true:.4f} s: {billed / true - 1:+.2%}")
    assert billed == pytest.approx(true, rel=0.01)
    assert 0 < receipt["latency"]["ttft_ms"] <= receipt["latency"]["total_ms"]
    return receipt


@pytest.mark.parametrize("name", ["plain.wav", "plain.mp3", "plain.webm", "piped.webm"])
def test_a_recording_gives_its_words_and_is_charged_by_the_second(gateway, name):
    sound = FILES[name]()
    response = transcribe(gateway, (name, sound))
    assert words(response.parse().text) == SPOKEN
    assert check_receipt(gateway, response, sound)["route"] == "/v1/audio/transcriptions"
    assert gateway.upstreams()["whisper"]["kind"] == WhisperCpp.kind


@pytest.mark.parametrize("name", RECORDERS)
def test_what_chromium_records(gateway, recordings, name):
    """Unlike ffmpeg, it leaves the length of a WebM cluster open, and times packets by a clock."""
    response = transcribe(gateway, (name, recordings[name]))
    assert {"weather", "river"} <= set(words(response.parse().text))
    check_receipt(gateway, response, recordings[name])


def test_a_transcript_as_text(gateway):
    response = transcribe(gateway, response_format="text")
    assert response.headers["content-type"].startswith("text/plain")
    assert words(response.parse()) == SPOKEN
    check_receipt(gateway, response)


def test_a_transcript_as_subtitles(gateway):
    response = transcribe(gateway, response_format="srt")
    assert re.match(r"1\n00:00:00,000 --> 00:00:0\d,\d{3}\n", response.parse())
    assert words(response.parse()) == SPOKEN
    check_receipt(gateway, response)


def test_a_verbose_transcript_has_the_length_that_is_charged(gateway):
    response = transcribe(gateway, **VERBOSE)
    transcript = response.parse()
    assert transcript.task == "transcribe"
    assert words(transcript.text) == SPOKEN
    assert words("".join(segment.text for segment in transcript.segments)) == SPOKEN
    billed = billed_seconds(check_receipt(gateway, response))
    assert billed == pytest.approx(transcript.duration, abs=0.001)


def test_a_stream_is_made_of_the_servers_one_reply(gateway):
    response = transcribe(gateway, stream=True)
    *deltas, done = response.parse()
    assert {delta.type for delta in deltas} == {"transcript.text.delta"}
    assert done.type == "transcript.text.done"
    assert "".join(delta.delta for delta in deltas) == done.text
    assert words(done.text) == SPOKEN
    assert check_receipt(gateway, response)["stream"]


def test_a_translation_is_asked_for_and_does_not_outlast_its_request(gateway):
    response = transcribe(gateway, route="translations", **VERBOSE)
    assert response.parse().task == "translate"
    assert words(response.parse().text) == SPOKEN
    assert check_receipt(gateway, response)["route"] == "/v1/audio/translations"

    assert transcribe(gateway, **VERBOSE).parse().task == "transcribe"


@pytest.mark.parametrize(
    ("route", "task"), [("transcriptions", "transcribe"), ("translations", "translate")]
)
def test_a_server_with_its_route_at_openais_path(route, task, tmp_path):
    path = "/v1/audio/transcriptions"
    with (
        WhisperCpp(tmp_path / "whisper", "--inference-path", path) as whisper,
        Gateway.configured(whisper_config(whisper.url + path) + ENGLISH, tmp_path / "g") as gateway,
    ):
        response = transcribe(gateway, route=route, **VERBOSE)
        assert (response.parse().task, words(response.parse().text)) == (task, SPOKEN)
        check_receipt(gateway, response)
        upstream = gateway.upstreams()["whisper"]
        assert (upstream["kind"], upstream["state"]) == (WhisperCpp.kind, "up")


def test_a_format_that_the_server_cannot_read_is_the_clients_fault(fresh):
    webm = ("words.webm", FILES["piped.webm"]())
    formats = [{}, {"response_format": "text"}, {"response_format": "srt"}, {"stream": True}]
    for options in formats * 2:
        with pytest.raises(openai.BadRequestError, match="failed to read audio data"):
            transcribe(fresh, webm, **options)
    assert fresh.upstreams()["whisper"]["state"] == "up"
    charges = [(it["status"], len(it["attempts"]), it["lines"]) for it in fresh.receipts()]
    assert charges == [(400, 1, [])] * 8


def test_a_word_in_place_of_a_number_is_the_clients_fault(fresh):
    """whisper.cpp answers 500."""
    for _ in range(8):
        with pytest.raises(openai.BadRequestError):
            transcribe(fresh, temperature="low")
    assert fresh.upstreams()["whisper"]["state"] == "up"


def test_a_language_that_the_server_does_not_know_spoils_no_other_request(fresh):
    """whisper.cpp transcribes, and then answers 500 when it comes to name the language."""
    with contextlib.suppress(openai.APIStatusError):
        transcribe(fresh, language="en-US", **VERBOSE)
    assert words(transcribe(fresh).parse().text) == SPOKEN
    assert [it["status"] for it in fresh.receipts()] in ([200, 200], [200, 400], [200])


@pytest.mark.parametrize(
    ("failing", "following"),
    [
        ({"response_format": "srt"}, {}),
        ({"route": "translations"}, VERBOSE),
        ({"language": "de"}, VERBOSE),
        ({"prompt": "Good morning."}, VERBOSE),
    ],
    ids=["format", "translation", "language", "prompt"],
)
def test_a_failed_request_leaves_nothing_to_the_next(fresh, failing, following):
    """whisper.cpp keeps the fields of a request that fails as the defaults of the next one."""
    # The server's first reply differs from its later ones in a probability.
    transcribe(fresh)
    before = transcribe(fresh, **following).parse().to_dict()
    with pytest.raises(openai.BadRequestError):
        transcribe(fresh, ("words.webm", FILES["piped.webm"]()), **failing)
    assert transcribe(fresh, **following).parse().to_dict() == before


@pytest.mark.parametrize("name", FILES)
def test_the_seconds_are_those_that_ffmpeg_decodes(measurer, name):
    sound = FILES[name]()
    check_receipt(measurer, transcribe(measurer, (name, sound)), sound)
