"""Warnings verify with the Standard Webhooks library."""

import queue
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from standardwebhooks import Webhook, WebhookVerificationError

from harness.gateway import Gateway

SECRET = "whsec_dGFjaG8gdGVzdHMgc2lnbiB3aXRoIHRoaXM="


@pytest.fixture
def receiver():
    calls = queue.Queue()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            calls.put((self.rfile.read(int(self.headers["content-length"])), dict(self.headers)))
            self.send_response(204)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/hook", calls
        server.shutdown()


def test_a_real_request_brings_a_warning_that_verifies(llama, receiver, tmp_path):
    url, calls = receiver
    config = tmp_path / "tacho.toml"
    config.write_text(f'[warnings]\nwebhook_url = "{url}"\nwebhook_secret_env = "HOOK_SECRET"\n')
    flags = ["--upstream", llama.url, "--config", config]
    with Gateway(tmp_path / "gateway", llama.model, *flags, HOOK_SECRET=SECRET) as gateway:
        gateway.limit({"budgets": [{"tokens": 1000, "per": "total", "warn_at": 0.01}]})
        reply = gateway.client.generate(messages=[{"role": "user", "content": "Hi"}], max_tokens=2)
        tokens = gateway.receipt(reply.request_id)["tokens"]
        body, headers = calls.get(timeout=20)

    event = Webhook(SECRET).verify(body, headers)

    assert event["data"]["spent"] == tokens["input"] + tokens["output"]
    with pytest.raises(WebhookVerificationError):
        Webhook(SECRET).verify(body.replace(b"default", b"another"), headers)
