"""Stand-ins for Bedrock, Vertex and Azure and for their token services, all on loopback."""

import base64
import json
import struct
import threading
import time
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any, Self

from harness.calls import Json
from harness.gateway import CONFIG, Gateway
from harness.scripted import event

WORDS = ["Bonjour, ", "薔薇."]
INPUT_TOKENS, OUTPUT_TOKENS = 11, 4

# Every secret that the token services give out or demand begins with this.
SECRET = "secret-marker"
IDENTITY_HEADER = f"{SECRET}-identity"
STRING_HEADER = 7


@dataclass
class Call:
    path: str
    headers: Mapping[str, str]
    body: bytes

    def json(self) -> Json:
        document: Json = json.loads(self.body)
        return document


class Loopback(ThreadingHTTPServer):
    def __init__(self, handler: type[BaseHTTPRequestHandler]) -> None:
        super().__init__(("127.0.0.1", 0), handler)
        self.address = f"127.0.0.1:{self.server_port}"
        self.url = f"http://{self.address}"
        self.calls: list[Call] = []
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()
        self.server_close()


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_: Any) -> None:
        pass

    def read_call(self) -> Call:
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        return Call(self.path, {name.lower(): it for name, it in self.headers.items()}, body)

    def send_bytes(self, kind: str, body: bytes, status: int = 200) -> None:
        self.send_response(status)
        self.send_header("content-type", kind)
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def send_json(self, document: object, status: int = 200) -> None:
        self.send_bytes("application/json", json.dumps(document).encode(), status)


class TokenServices(Loopback):
    """Each answer has new credentials, which last for `lifetime_s`."""

    def __init__(self) -> None:
        self.lifetime_s = 3600
        self.is_down = False
        self.expiries: dict[str, int] = {}
        super().__init__(TokenHandler)

    def variables(self) -> dict[str, str]:
        """They keep all three chains from their clouds' metadata addresses."""
        return {
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONTAINER_CREDENTIALS_FULL_URI": f"{self.url}/aws",
            "GCE_METADATA_HOST": self.address,
            "IDENTITY_ENDPOINT": f"{self.url}/azure",
            "IDENTITY_HEADER": IDENTITY_HEADER,
        }


class TokenHandler(Handler):
    server: TokenServices

    def do_GET(self) -> None:
        self.server.calls.append(self.read_call())
        if self.server.is_down:
            return self.send_json({"error": "no identity is assigned"}, 403)
        token = f"{SECRET}-token-{len(self.server.calls)}"
        expiry = self.server.expiries[token] = int(time.time()) + self.server.lifetime_s
        if self.path.startswith("/aws"):
            date = f"{datetime.fromtimestamp(expiry, UTC):%Y-%m-%dT%H:%M:%SZ}"
            keys = {"AccessKeyId": "ASIAEXAMPLE", "SecretAccessKey": signing_key(token)}
            return self.send_json({**keys, "Token": token, "Expiration": date})
        bearer = {"access_token": token, "token_type": "Bearer"}
        if self.path.startswith("/azure"):
            resource = "https://cognitiveservices.azure.com"
            return self.send_json({**bearer, "expires_on": str(expiry), "resource": resource})
        return self.send_json({**bearer, "expires_in": self.server.lifetime_s})


class Cloud(Loopback):
    """It has the routes of all three clouds.

    Bedrock's stream is `frames`. With a `refusal`, every call gets that status and a message which
    quotes its credentials, as Amazon's does for a bad signature.
    """

    def __init__(self) -> None:
        self.frames = [chunk_frame(it) for it in claude_events()]
        self.refusal: int | None = None
        super().__init__(CloudHandler)


class CloudHandler(Handler):
    server: Cloud

    def do_GET(self) -> None:
        self.send_json({}, 404)

    def do_POST(self) -> None:
        call = self.read_call()
        self.server.calls.append(call)
        path = call.path.partition("?")[0]
        if self.server.refusal:
            message = f"The token {token_in(call)} has expired."
            self.send_json({"message": message}, self.server.refusal)
        elif path.endswith("/count-tokens"):
            self.send_json({"inputTokens": INPUT_TOKENS})
        elif path.endswith("/count-tokens:rawPredict"):
            self.send_json({"input_tokens": INPUT_TOKENS})
        elif path.endswith("/invoke-with-response-stream"):
            self.send_bytes("application/vnd.amazon.eventstream", b"".join(self.server.frames))
        elif path.endswith(("/invoke", "Predict", "/anthropic/v1/messages")):
            if call.json().get("stream"):
                self.send_bytes("text/event-stream", b"".join(map(event, claude_events())))
            else:
                self.send_json(claude_message())
        elif path.endswith("/chat/completions"):
            self.send_bytes("text/event-stream", chat_stream())
        else:
            self.send_json({}, 404)


def gateway_with(tokens: TokenServices, config: str, folder: Path, **more: str) -> Gateway:
    """The only safe way to start one that has `auth`."""
    folder.mkdir(parents=True)
    (folder / CONFIG).write_text(config)
    return Gateway(folder, "chat", "--config", folder / CONFIG, **tokens.variables(), **more)


def signing_key(token: str) -> str:
    """The secret key that goes with a session token."""
    return token.replace("token", "key")


def token_in(call: Call) -> str:
    bearer = call.headers["authorization"].removeprefix("Bearer ")
    return call.headers.get("x-amz-security-token", bearer)


def claude_message() -> Json:
    return {
        **{"id": "msg_1", "type": "message", "role": "assistant", "model": "claude"},
        "content": [{"type": "text", "text": "".join(WORDS)}],
        **{"stop_reason": "end_turn", "stop_sequence": None},
        "usage": {"input_tokens": INPUT_TOKENS, "output_tokens": OUTPUT_TOKENS},
    }


def claude_events() -> list[Json]:
    usage = {"input_tokens": INPUT_TOKENS, "output_tokens": 1}
    start: Json = {**claude_message(), "content": [], "stop_reason": None, "usage": usage}
    deltas = ({"type": "text_delta", "text": it} for it in WORDS)
    ending = {"stop_reason": "end_turn", "stop_sequence": None}
    return [
        {"type": "message_start", "message": start},
        {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
        *({"type": "content_block_delta", "index": 0, "delta": it} for it in deltas),
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": ending, "usage": {"output_tokens": OUTPUT_TOKENS}},
        {"type": "message_stop"},
    ]


def chat_stream() -> bytes:
    usage = {"prompt_tokens": INPUT_TOKENS, "completion_tokens": OUTPUT_TOKENS}
    chunks: list[Json] = [{"choices": [{"index": 0, "delta": {"content": it}}]} for it in WORDS]
    chunks += [{"choices": [{"index": 0, "delta": {}, "finish_reason": "stop"}], "usage": usage}]
    return b"".join(map(event, chunks)) + b"data: [DONE]\n\n"


def chunk_frame(document: Json) -> bytes:
    """Bedrock pads each chunk with `p`."""
    payload = {"bytes": base64.b64encode(json.dumps(document).encode()).decode(), "p": "abcdef"}
    return frame({":message-type": "event", ":event-type": "chunk"}, payload)


def exception_frame(kind: str, message: str) -> bytes:
    return frame({":message-type": "exception", ":exception-type": kind}, {"message": message})


def frame(headers: Mapping[str, str], document: Json) -> bytes:
    head = b"".join(
        bytes([len(name)])
        + name.encode()
        + struct.pack(">BH", STRING_HEADER, len(it))
        + it.encode()
        for name, it in {**headers, ":content-type": "application/json"}.items()
    )
    payload = json.dumps(document).encode()
    lengths = struct.pack(">II", 16 + len(head) + len(payload), len(head))
    return with_checksum(with_checksum(lengths) + head + payload)


def with_checksum(data: bytes) -> bytes:
    return data + struct.pack(">I", zlib.crc32(data))
