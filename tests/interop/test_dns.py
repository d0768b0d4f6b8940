"""`discover = "dns"`, through the system's resolver, which reads the test's files."""

import contextlib
import itertools
import signal
import time

import pytest

from harness.cluster import HTTP, TOKEN, Replica, bearer, code, request_id
from harness.process import eventually
from harness.scripted import Scripted

HOST = "engines.test"
ADDRESSES = ["127.0.0.11", "127.0.0.12", "127.0.0.13"]


class Names:
    """Files that take the place of the system's, for the processes that `wrapper` starts."""

    def __init__(self, folder):
        files = {"hosts": "", "host.conf": "multi on\n", "nsswitch.conf": "hosts: files\n"}
        for name, text in files.items():
            (folder / name).write_text(text)
        self._hosts = folder / "hosts"
        mounts = " && ".join(f'mount --bind "$0/{name}" /etc/{name}' for name in files)
        unshare = ["unshare", "--map-root-user", "--mount"]
        self.wrapper = [*unshare, "sh", "-c", f'{mounts} && exec "$@"', folder]

    def resolve_to(self, *addresses):
        # In one write of one length, so that no lookup finds the file empty.
        with self._hosts.open("r+") as hosts:
            hosts.write("".join(f"{address} {HOST}\n" for address in addresses).ljust(200))


@pytest.fixture
def engines():
    with contextlib.ExitStack() as running:
        first = running.enter_context(Scripted(ADDRESSES[0]))
        others = [running.enter_context(Scripted(it, first.server_port)) for it in ADDRESSES[1:]]
        yield [first, *others]


@pytest.fixture
def names(tmp_path):
    return Names(tmp_path)


@pytest.fixture
def node(engines, names, tmp_path):
    config = f"""
        [[upstreams]]
        name = "gpu"
        url = "http://{HOST}:{engines[0].server_port}"
        discover = "dns"
        kind = "compatible"
        concurrency = 2
        [[models]]
        name = "chat"
        upstreams = ["gpu"]
        price = {{ input = 1, output = 2 }}
    """
    node = Replica(tmp_path / "node", config)
    node.wrapper = names.wrapper
    names.resolve_to(*ADDRESSES[:2])
    with node.start().process:
        yield node


def states(node):
    return {it["name"]: it["state"] for it in node.get("upstreams")["data"]}


def up(*positions):
    return {f"gpu@{ADDRESSES[position]}": "up" for position in positions}


def served_by(node, key, requests):
    """Each request is a new conversation."""
    asked = ([{"role": "user", "content": f"{number}"}] for number in range(requests))
    ids = [request_id(node.chat(key, messages=it).raise_for_status()) for it in asked]
    return {node.get(f"requests/{it}")["upstream"] for it in ids}


def test_engines_are_routed_to_and_measured_one_by_one_as_they_come_and_go(node, engines, names):
    key = node.new_key("acme")
    assert states(node) == up(0, 1)
    assert served_by(node, key, 4) == set(up(0, 1))
    assert engines[0].hosts == {f"{HOST}:{engines[0].server_port}"}
    assert node.get("upstreams/gpu")["concurrency"] == 4

    with node.open_stream(key) as one, node.open_stream(key, messages=[]) as other:
        names.resolve_to(*ADDRESSES[1:])
        eventually(lambda: states(node) == up(1, 2))
        for engine in engines:
            engine.gate.set()
        assert all(stream.read().endswith(b"[DONE]\n\n") for stream in (one, other))
    assert served_by(node, key, 6) == set(up(1, 2))

    rows = node.get("usage?group_by=upstream")["data"]
    counted = {row["upstream"]: row["requests"] for row in rows}
    assert counted == dict(zip(up(0, 1, 2), (len(it.received) for it in engines), strict=True))
    metrics = HTTP.get(f"{node.admin_url}/metrics", headers=bearer(TOKEN)).text
    assert 'ttft_seconds_count{tenant="acme",model="chat",upstream="gpu@127.0.0.13"}' in metrics
    # A reload audits every price that is not as it was recorded, and a new address changes none.
    node.admin("POST", "reload").raise_for_status()
    assert not [it for it in node.get("audit")["data"] if it["action"].startswith("price")]


@pytest.mark.full(part="upgrade")
def test_a_service_with_no_engine_is_down_until_it_has_one(node, names):
    key = node.new_key("acme")
    names.resolve_to()
    assert eventually(lambda: states(node).get("gpu")) == "down"
    assert states(node) == {"gpu": "down"}
    refused = node.chat(key)
    assert (code(refused), "has no address" in refused.text) == ("no_upstream_available", True)
    assert node.get("upstreams/gpu")["external"] is False
    names.resolve_to(ADDRESSES[2])
    eventually(lambda: states(node) == up(2))
    assert served_by(node, key, 1) == set(up(2))


@pytest.mark.full(part="upgrade")
def test_a_drain_of_all_covers_new_engines_and_that_of_one_ends_with_it(node, names):
    node.admin("POST", "upstreams/gpu/drain").raise_for_status()
    node.admin("POST", f"upstreams/gpu@{ADDRESSES[0]}/drain").raise_for_status()
    names.resolve_to(*ADDRESSES[1:])
    eventually(lambda: states(node) == dict.fromkeys(up(1, 2), "drained"))
    assert node.admin("POST", "upstreams/gpu/resume").json()["state"] == "up"

    names.resolve_to(*ADDRESSES)
    eventually(lambda: states(node) == up(0, 1, 2))
    node.process.send(signal.SIGHUP)
    eventually(lambda: "is reloaded" in node.process.output())
    assert states(node) == up(0, 1, 2)


@pytest.mark.full(part="upgrade")
def test_a_drain_ends_with_an_engine_that_went_while_the_gateway_was_stopped(node, names):
    for name in up(0, 1):
        node.admin("POST", f"upstreams/{name}/drain").raise_for_status()
    stays = {f"gpu@{ADDRESSES[1]}": "drained"}
    node.stop()
    names.resolve_to(ADDRESSES[1])
    with node.start().process:
        assert states(node) == stays
        names.resolve_to(*ADDRESSES[:2])
        eventually(lambda: states(node) == up(0) | stays)


@pytest.mark.full(part="upgrade")
def test_an_engine_that_stays_is_checked_however_often_the_others_change(node, engines, names):
    others = itertools.cycle([ADDRESSES[1:2], ADDRESSES[2:], ADDRESSES[1:]])
    engines[0].shutdown()
    engines[0].server_close()

    def is_found_down():
        names.resolve_to(ADDRESSES[0], *next(others))
        time.sleep(1.9)
        return states(node)[f"gpu@{ADDRESSES[0]}"] == "down"

    eventually(is_found_down, patience_s=25)
