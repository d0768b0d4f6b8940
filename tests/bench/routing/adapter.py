"""Gives an engine the parts of vLLM's API that vllm-router depends on.

That router asks its workers to tokenise each prompt, and goes by load alone if they cannot. Every
router is put in front of adapters, so that all pay for the extra hop.
"""

import http.client
import json
import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Self
from urllib.parse import urlsplit

from harness.engines import Engine
from harness.process import PATIENCE_S
from routing.prompts import Prompts

# vllm-router adds these to every request, and the built-in engine refuses fields it does not know.
ADDED_FIELDS = {
    "continue_final_message",
    "include_reasoning",
    "no_stop_trim",
    "return_hidden_states",
    "separate_reasoning",
    "skip_special_tokens",
    "stream_reasoning",
}
HOP_HEADERS = {"connection", "content-length", "host", "keep-alive", "transfer-encoding"}


class Adapter(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self, engine: Engine, prompts: Prompts) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.engine = engine
        self.prompts = prompts
        self.chats = 0

    def __enter__(self) -> Self:
        threading.Thread(target=self.serve_forever, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()
        self.server_close()


class Handler(BaseHTTPRequestHandler):
    """Speaks HTTP/1.0, so a reply ends with its connection."""

    server: Adapter
    disable_nagle_algorithm = True

    def do_GET(self) -> None:
        self.relay(None)

    def do_POST(self) -> None:
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        if self.path == "/v1/chat/completions":
            self.server.chats += 1
            self.relay(json.dumps({k: v for k, v in request.items() if k not in ADDED_FIELDS}))
        elif self.path == "/tokenize":
            tokens = self.server.prompts.tokens(request["messages"])
            self.send_response(200)
            self.send_header("content-type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps({"count": len(tokens), "tokens": tokens}).encode())
        else:
            self.send_error(404)

    def relay(self, body: str | None) -> None:
        address = urlsplit(self.server.engine.url).netloc
        with closing(http.client.HTTPConnection(address, timeout=PATIENCE_S)) as engine:
            engine.request(self.command, self.path, body, end_to_end(self.headers.items()))
            reply = engine.getresponse()
            self.send_response_only(reply.status)
            for header in end_to_end(reply.getheaders()).items():
                self.send_header(*header)
            self.end_headers()
            while piece := reply.read1():
                self.wfile.write(piece)

    def log_message(self, *_: Any) -> None:
        pass


def end_to_end(headers: list[tuple[str, str]]) -> dict[str, str]:
    return {name: value for name, value in headers if name.lower() not in HOP_HEADERS}
