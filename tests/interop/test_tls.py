"""The SDK reaches the gateway over TLS, by HTTP/1.1 and by HTTP/2."""

import httpx2
import openai
import pytest

from harness.calls import Client
from harness.certificates import Authority
from harness.gateway import Gateway, upstreams_config
from harness.requests import STREAM_WITH_USAGE, exactly
from harness.traffic import one_receipt_each

either_version = pytest.mark.parametrize("version", ["HTTP/1.1", "HTTP/2"])


@pytest.fixture
def files(tmp_path):
    return tmp_path / "cert.pem", tmp_path / "key.pem"


@pytest.fixture
def authority(files, tmp_path):
    authority = Authority(tmp_path / "first")
    authority.issue(*files)
    return authority


@pytest.fixture
def tls(files, authority):
    cert_file, key_file = files
    return f'tls = {{ cert_file = "{cert_file}", key_file = "{key_file}" }}\n'


@pytest.fixture
def gateway(llama, tls, tmp_path):
    with Gateway.configured(tls + upstreams_config(llama=llama), tmp_path / "gateway") as it:
        yield it


def connect(gateway, authority, version="HTTP/1.1"):
    http = httpx2.Client(verify=authority.trust(), http2=version == "HTTP/2")
    return Client(gateway.base_url, gateway.key, gateway.client.model, http)


@either_version
@pytest.mark.parametrize("mode", [{}, STREAM_WITH_USAGE], ids=["blocking", "stream"])
def test_reply_and_receipt(gateway, authority, version, mode):
    client = connect(gateway, authority, version)
    assert gateway.base_url.startswith("https://")
    assert client.sdk.models.with_raw_response.list().http_version == version

    reply = client.generate(**exactly(8), **mode)
    receipt = client.sdk.get(f"/receipts/{reply.request_id}", cast_to=object)
    assert reply.last("usage")["completion_tokens"] == 8
    assert (receipt["outcome"], receipt["tokens"]["output"]) == ("ok", 8)


def test_streams_share_an_http2_connection(gateway, authority):
    client = connect(gateway, authority, "HTTP/2")
    responses = [client.start(**exactly(tokens), **STREAM_WITH_USAGE) for tokens in (24, 16, 8)]
    assert len({id(it.http_response.extensions["network_stream"]) for it in responses}) == 1

    counts = [list(response.parse())[-1].usage.completion_tokens for response in responses]
    assert counts == [24, 16, 8]
    one_receipt_each(gateway, (response.headers["x-tacho-request-id"] for response in responses))


@either_version
def test_certificate_replaced_by_reload(gateway, authority, files, tmp_path, version):
    stream = connect(gateway, authority, version).start(**exactly(64), **STREAM_WITH_USAGE)
    second = Authority(tmp_path / "second")
    second.issue(*files)
    gateway.reload().raise_for_status()

    assert connect(gateway, second, version).sdk.models.list().data
    with pytest.raises(openai.APIConnectionError) as caught:
        connect(gateway, authority, version).sdk.models.list()
    assert "CERTIFICATE_VERIFY_FAILED" in str(caught.value.__cause__)
    assert list(stream.parse())[-1].usage.completion_tokens == 64


def test_reload_refuses_a_key_of_another_certificate(gateway, authority, files, tmp_path):
    _, key_file = files
    authority.issue(tmp_path / "unused.pem", key_file)

    assert gateway.reload().is_client_error
    assert connect(gateway, authority).sdk.models.list().data


def test_admin_listener(llama, tls, authority, tmp_path):
    config = f"{upstreams_config(llama=llama)}[admin]\n{tls}"
    with Gateway.configured(config, tmp_path / "gateway") as gateway:
        assert gateway.admin_url.startswith("https://")
        headers = {"authorization": f"Bearer {gateway.admin_token}"}
        url = f"{gateway.admin_url}/admin/v1/upstreams"
        assert httpx2.get(url, headers=headers, verify=authority.trust()).is_success
