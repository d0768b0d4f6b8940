"""The gateway reaches a real engine by HTTP/2, and through real outbound proxies."""

import contextlib
import json

import openai
import pytest

from harness.certificates import Authority
from harness.gateway import CONFIG, Gateway
from harness.proxies import PASSWORD, USER, Microsocks, Nginx, Socat, Tinyproxy
from harness.requests import STREAM_WITH_USAGE, exactly
from harness.traffic import one_receipt_each


@pytest.fixture
def authority(tmp_path):
    return Authority(tmp_path / "authority")


@pytest.fixture
def running():
    with contextlib.ExitStack() as stack:
        yield stack.enter_context


@pytest.fixture
def front(llama, authority, running, tmp_path):
    def start(directives=""):
        return running(Nginx(llama.url, tmp_path / "front", authority, directives))

    return start


@pytest.fixture
def gateway_to(llama, authority, running, tmp_path):
    def start(url, keys="", **variables):
        config = tmp_path / CONFIG
        # With one thread, every request finds the connections that earlier ones opened.
        config.write_text(
            "threads = 1\n"
            f'[[upstreams]]\nname = "llama"\nurl = "{url}"\nkind = "llama.cpp"\n{keys}\n'
            f'[[models]]\nname = "{llama.model}"\nupstreams = ["llama"]\n'
        )
        variables["SSL_CERT_FILE"] = str(authority.cert_file)
        return running(Gateway(tmp_path / "gateway", llama.model, "--config", config, **variables))

    return start


def url_of(nginx):
    return f"https://127.0.0.1:{nginx.port}/v1"


def assert_metered(gateway, mode):
    reply = gateway.client.generate(**exactly(8), **mode)
    receipt = gateway.receipt(reply.request_id)
    assert reply.last("usage")["completion_tokens"] == 8
    assert (receipt["outcome"], receipt["tokens"]["output"]) == ("ok", 8)
    assert receipt["latency"]["ttft_ms"] > 0
    assert len(receipt["attempts"]) == 1


@pytest.mark.parametrize(("keys", "version"), [("", "HTTP/2.0"), ("http2 = false", "HTTP/1.1")])
def test_version_is_negotiated(front, gateway_to, keys, version):
    nginx = front()
    gateway = gateway_to(url_of(nginx), keys)
    assert_metered(gateway, {})
    assert_metered(gateway, STREAM_WITH_USAGE)
    assert [used for used, _ in nginx.chats(2)] == [version, version]


def test_a_hang_up_ends_its_own_stream_alone(front, gateway_to):
    nginx = front()
    gateway = gateway_to(url_of(nginx), "concurrency = 4")
    abandoned = gateway.client.start(**exactly(1500), **STREAM_WITH_USAGE)
    kept = gateway.client.start(**exactly(24), **STREAM_WITH_USAGE)
    abandoned.http_response.close()

    assert list(kept.parse())[-1].usage.completion_tokens == 24
    assert len(nginx.chats(2)) == 2
    receipt = gateway.receipt(abandoned.headers["x-tacho-request-id"])
    assert receipt["outcome"] == "cancelled"
    assert receipt["tokens"]["output"] < 1500


@pytest.mark.parametrize("limit", ["keepalive_requests 2;", "http2_max_concurrent_streams 1;"])
def test_a_server_s_limits_fail_no_request(front, gateway_to, limit):
    gateway = gateway_to(url_of(front(limit)), "concurrency = 4")
    for _ in range(2):
        responses = [gateway.client.start(**exactly(8), **STREAM_WITH_USAGE) for _ in range(3)]
        counts = [list(response.parse())[-1].usage.completion_tokens for response in responses]
        assert counts == [8, 8, 8]
    assert [len(receipt["attempts"]) for receipt in gateway.receipts()] == [1] * 6
    one_receipt_each(gateway, (receipt["id"] for receipt in gateway.receipts()))


@pytest.mark.parametrize("upstream_scheme", ["http", "https"])
@pytest.mark.parametrize("proxy_scheme", ["http", "https", "socks5"])
def test_proxy(
    llama, front, gateway_to, authority, running, tmp_path, proxy_scheme, upstream_scheme
):
    program = Microsocks if proxy_scheme == "socks5" else Tinyproxy
    proxy = entry = running(program(tmp_path / "proxy"))
    if proxy_scheme == "https":
        entry = running(Socat(proxy, tmp_path / "proxy-tls", authority))
    url = url_of(front()) if upstream_scheme == "https" else llama.url
    proxy_url = f"{proxy_scheme}://{USER}:{PASSWORD}@127.0.0.1:{entry.port}"
    gateway = gateway_to(url, f'proxy = "{proxy_url}"')

    assert_metered(gateway, {})
    assert_metered(gateway, STREAM_WITH_USAGE)
    assert url.split("/")[2] in proxy.output()


@pytest.mark.parametrize("upstream_scheme", ["http", "https"])
@pytest.mark.parametrize(("proxy_scheme", "program"), [("http", Tinyproxy), ("socks5", Microsocks)])
def test_wrong_password(
    llama, front, gateway_to, running, tmp_path, proxy_scheme, program, upstream_scheme
):
    proxy = running(program(tmp_path / "proxy"))
    url = url_of(front()) if upstream_scheme == "https" else llama.url
    proxy_url = f"{proxy_scheme}://{USER}:wrong-password@127.0.0.1:{proxy.port}"
    gateway = gateway_to(url, f'proxy = "{proxy_url}"')

    with pytest.raises(openai.InternalServerError) as caught:
        gateway.client.generate(**exactly(8))
    assert caught.value.status_code == 502
    told = caught.value.response.text + json.dumps(gateway.upstreams()) + gateway.output()
    assert "wrong-password" not in told
