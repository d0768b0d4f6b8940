"""whisper.cpp, a recording of known words in any format, and an upstream that hears nothing."""

import json
import re
import subprocess
import tempfile
import threading
from decimal import Decimal
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any, Self

from harness.calls import Json
from harness.engines import Engine
from harness.process import CACHE, PATIENCE_S, free_port

PROGRAMS = CACHE / "whisper" / "bin"
RECORDING = CACHE / "recording" / "words.wav"
SCRIPT = Path(__file__).parent.parent / "speech" / "words.txt"
PER_SECOND = Decimal("0.0001")


class WhisperCpp(Engine):
    kind = "whisper.cpp"
    model = "whisper"
    ready_path = "/health"

    def __init__(self, folder: Path, *flags: str) -> None:
        port = free_port()
        command: list[str | Path] = [
            *(PROGRAMS / "whisper-server", "--model", CACHE / "whisper_model" / "tiny.bin"),
            *("--host", "127.0.0.1", "--port", str(port), "--tmp-dir", folder),
            *("--threads", "1", "--no-gpu", "--no-flash-attn", "--no-language-probabilities"),
            # It reads five seconds at a time and not thirty, which is ten times as fast.
            *("--audio-ctx", "256"),
            *flags,
        ]
        super().__init__(command, folder, {"PATH": str(PROGRAMS)}, port)


class Canned(ThreadingHTTPServer):
    """Answers a request for speech with `sound`, and any other with a transcript of one word."""

    def __init__(self, sound: bytes = b"") -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.sound = sound
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()
        self.server_close()


class Handler(BaseHTTPRequestHandler):
    server: Canned

    def do_GET(self) -> None:
        self._answer("application/json", b"{}")

    def do_POST(self) -> None:
        self.rfile.read(int(self.headers["content-length"]))
        if self.path.endswith("/speech"):
            self._answer("audio/mpeg", self.server.sound)
        else:
            self._answer("application/json", json.dumps({"text": "Hello"}).encode())

    def log_message(self, *_: Any) -> None:
        pass

    def _answer(self, kind: str, body: bytes) -> None:
        self.send_response(200)
        self.send_header("content-type", kind)
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


def whisper_config(url: str) -> str:
    """whisper.cpp lists no models, so its one is named here."""
    return f"""
        [[upstreams]]
        name = "whisper"
        url = "{url}"

        [[models]]
        name = "whisper"
        upstreams = ["whisper"]
        price = {{ second = {PER_SECOND} }}
    """


def ffmpeg(*arguments: str | Path) -> bytes:
    command = [PROGRAMS / "ffmpeg", "-nostdin", "-loglevel", "error", *arguments]
    return subprocess.run(command, stdout=subprocess.PIPE, timeout=PATIENCE_S, check=True).stdout


def saved(options: str) -> bytes:
    """The recording as ffmpeg writes it to a file, whose lengths it goes back to fill in."""
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "sound"
        ffmpeg("-i", RECORDING, *options.split(), file)
        return file.read_bytes()


def piped(options: str) -> bytes:
    """The recording as a recorder streams it, with no lengths and no index."""
    return ffmpeg("-i", RECORDING, *options.split(), "pipe:")


def decoded_seconds(sound: bytes) -> float:
    with tempfile.NamedTemporaryFile() as file:
        file.write(sound)
        file.flush()
        return len(ffmpeg("-i", file.name, "-ac", "1", "-ar", "48000", "-f", "u8", "pipe:")) / 48000


def words(text: str) -> list[str]:
    return re.findall(r"[a-z]+", text.lower())


def billed_seconds(receipt: Json) -> float:
    """Checks that the receipt charges for seconds alone, which Tacho measured."""
    (line,) = receipt["lines"]
    assert (receipt["outcome"], line["unit"]) == ("ok", "second")
    assert receipt["flags"] == ["usage_measured"]
    assert Decimal(receipt["cost"]) == Decimal(str(line["quantity"])) * PER_SECOND
    return float(line["quantity"])
