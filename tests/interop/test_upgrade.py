"""A reload or a new process disturbs no client, and no receipt."""

import signal

import httpx2
import pytest

from harness.calls import Client
from harness.certificates import Authority
from harness.gateway import Gateway, banner_field, upstreams_config
from harness.requests import STREAM_WITH_USAGE, exactly
from harness.traffic import TOKENS, Traffic, one_receipt_each

pytestmark = pytest.mark.full(part="upgrade")

# Enough to outlast the change many times over.
LONG = 128


def config(engine, output_price):
    return f"""
        {upstreams_config(llama=engine)}
        [[models]]
        name = "smol"
        upstreams = ["llama"]
        price = {{ input = 0, output = "{output_price}" }}
    """


@pytest.fixture
def gateway(llama, tmp_path):
    with Gateway.configured(config(llama, "1.00"), tmp_path / "gateway") as it:
        yield it


class LongStream:
    """A stream that has begun, and is read to its end later."""

    def __init__(self, client):
        response = client.start(**exactly(LONG), **STREAM_WITH_USAGE)
        self.request_id = response.headers["x-tacho-request-id"]
        self._chunks = response.parse()
        next(self._chunks)

    def is_open(self, gateway):
        return self.request_id not in {receipt["id"] for receipt in gateway.receipts()}

    def finish(self):
        *_, last = self._chunks
        assert last.usage.completion_tokens == LONG


def prices(gateway):
    return {receipt["price"]["output"] for receipt in gateway.receipts()}


def assert_nothing_lost(gateway, traffic, stream):
    assert [call for call in traffic.calls if call.error] == []
    tokens = {call.request_id: TOKENS for call in traffic.calls} | {stream.request_id: LONG}
    receipts = one_receipt_each(gateway, tokens)
    for request_id, receipt in receipts.items():
        assert (receipt["outcome"], receipt["tokens"]["output"]) == ("ok", tokens[request_id])
    assert receipts[stream.request_id]["price"]["output"] == "1.00"


@pytest.mark.parametrize("by", ["api", "signal"])
def test_reload_under_load(llama, gateway, by):
    with Traffic(gateway, clients=2) as traffic:
        traffic.wait_for_more(2)
        stream = LongStream(gateway.client)
        gateway.config_file.write_text(config(llama, "2.00"))
        if by == "api":
            gateway.reload().raise_for_status()
        else:
            gateway.send(signal.SIGHUP)
        gateway.wait_for("the new price", lambda: "2.00" in prices(gateway))
        assert stream.is_open(gateway)
    stream.finish()
    assert_nothing_lost(gateway, traffic, stream)


def test_upgrade_under_load(llama, gateway, tmp_path):
    with Traffic(gateway, clients=2) as traffic:
        traffic.wait_for_more(2)
        stream = LongStream(gateway.client)
        # Only the new process reads this, so a price tells which of the two served a request.
        gateway.config_file.write_text(config(llama, "2.00"))
        with gateway.successor(tmp_path / "successor") as successor:
            assert banner_field(successor, "Base URL") == gateway.base_url
            assert banner_field(successor, "Admin API") == gateway.admin_url
            assert stream.is_open(gateway)

            stream.finish()
            assert gateway.wait_for_exit() == 0
            traffic.wait_for_more(4)
            traffic.stop()
            assert_nothing_lost(gateway, traffic, stream)
            assert prices(gateway) == {"1.00", "2.00"}


def test_http2_stream_outlives_an_upgrade(llama, tmp_path):
    authority, cert, key = Authority(tmp_path / "ca"), tmp_path / "cert.pem", tmp_path / "key.pem"
    authority.issue(cert, key)
    tls = f'tls = {{ cert_file = "{cert}", key_file = "{key}" }}'
    with Gateway.configured(tls + config(llama, "1.00"), tmp_path / "gateway") as gateway:
        http = httpx2.Client(verify=authority.trust(), http2=True)
        stream = LongStream(Client(gateway.base_url, gateway.key, llama.model, http))
        with gateway.successor(tmp_path / "successor") as successor:
            assert banner_field(successor, "Base URL") == gateway.base_url
            stream.finish()
            assert gateway.wait_for_exit() == 0
