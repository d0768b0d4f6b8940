"""Engines last for the whole run. Each test gets its own gateway, and so an empty ledger."""

import contextlib
import signal
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pytest
from playwright.sync_api import Browser

from harness.browser import Dashboard, chromium
from harness.cluster import TOKEN, Cluster, Replica
from harness.engines import BUILTIN_MODEL, Engine, LlamaCpp, Ollama
from harness.gateway import Gateway
from harness.scripted import Scripted
from harness.stores import Postgres, Valkey
from harness.torch_engines import Sglang, Vllm

TOOLS_TEMPLATE = Path(__file__).parent / "models" / "tools.jinja"

# The servers have their own process groups, so only the fixtures' teardown ends them.
signal.signal(signal.SIGTERM, signal.default_int_handler)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items: list[pytest.Function]) -> None:
    """Gives one worker all of a file, or all that needs an engine which is slow to start."""
    for item in items:
        parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
        slow_engines = [it for it in ("vllm", "sglang") if it in parameters]
        item.add_marker(pytest.mark.xdist_group(next(iter(slow_engines), item.path.stem)))


@pytest.fixture(scope="session")
def llama(tmp_path_factory: pytest.TempPathFactory) -> Iterator[LlamaCpp]:
    with LlamaCpp(tmp_path_factory.mktemp("llama"), "--chat-template-file", TOOLS_TEMPLATE) as it:
        yield it


@pytest.fixture(scope="session")
def ollama(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Ollama]:
    with Ollama(tmp_path_factory.mktemp("ollama")) as it:
        yield it


@pytest.fixture(scope="session")
def vllm(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Vllm]:
    with Vllm(tmp_path_factory.mktemp("vllm")) as it:
        yield it


@pytest.fixture(scope="session")
def sglang(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Sglang]:
    with Sglang(tmp_path_factory.mktemp("sglang")) as it:
        yield it


@pytest.fixture(scope="module", params=["llama", "ollama", "vllm", "sglang"])
def any_engine(request: pytest.FixtureRequest) -> Engine:
    """Each of the four engines in turn."""
    chosen: Engine = request.getfixturevalue(request.param)
    return chosen


@pytest.fixture(params=["llama", "ollama"])
def engine(request: pytest.FixtureRequest) -> Engine:
    """Each of the two engines that start at once, in turn."""
    chosen: Engine = request.getfixturevalue(request.param)
    return chosen


@pytest.fixture(params=[LlamaCpp, Ollama], ids=["llama", "ollama"])
def start_engine(request: pytest.FixtureRequest) -> Callable[..., Engine]:
    """Each engine's class in turn, for a test that starts or kills one itself."""
    chosen: Callable[..., Engine] = request.param
    return chosen


@pytest.fixture
def gateway(engine: Engine, tmp_path: Path) -> Iterator[Gateway]:
    with Gateway.before(engine, tmp_path / "gateway") as it:
        yield it


@pytest.fixture
def llama_gateway(llama: LlamaCpp, tmp_path: Path) -> Iterator[Gateway]:
    with Gateway.before(llama, tmp_path / "gateway") as it:
        yield it


@pytest.fixture
def ollama_gateway(ollama: Ollama, tmp_path: Path) -> Iterator[Gateway]:
    with Gateway.before(ollama, tmp_path / "gateway") as it:
        yield it


@pytest.fixture(scope="module")
def builtin(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Gateway]:
    """A gateway with its own engine. It lasts for one file of tests, to load the model once."""
    with Gateway.with_builtin(BUILTIN_MODEL, tmp_path_factory.mktemp("builtin")) as it:
        yield it


@pytest.fixture
def scripted() -> Iterator[Scripted]:
    with Scripted() as it:
        yield it


@pytest.fixture
def postgres(tmp_path: Path) -> Iterator[Postgres]:
    with Postgres(tmp_path / "postgres") as it:
        yield it


@pytest.fixture
def valkey(tmp_path: Path) -> Iterator[Valkey]:
    with Valkey(tmp_path / "valkey") as it:
        yield it


@pytest.fixture
def cluster(
    postgres: Postgres, valkey: Valkey, scripted: Scripted, tmp_path: Path
) -> Iterator[Cluster]:
    """With no replica yet."""
    with Cluster(tmp_path / "replicas", postgres, valkey, scripted.url) as it:
        yield it


@pytest.fixture(scope="module")
def browser() -> Iterator[Browser]:
    with chromium() as it:
        yield it


@pytest.fixture
def open_tab(browser: Browser) -> Iterator[Callable[..., Dashboard]]:
    """Opens a gateway's dashboard. A test fails if a page logs, throws or calls elsewhere."""
    tabs: list[Dashboard] = []

    def open_one(gateway: Gateway | Replica, **options: Any) -> Dashboard:
        tabs.append(Dashboard(browser, gateway.admin_url, **options))
        return tabs[-1]

    yield open_one
    for tab in tabs:
        tab.page.close()
    assert [fault for tab in tabs for fault in tab.faults] == []


@pytest.fixture
def start_node(
    scripted: Scripted, tmp_path: Path, request: pytest.FixtureRequest
) -> Iterator[Callable[..., tuple[Replica, Dashboard]]]:
    """Starts a single node on the scripted engine, and opens its dashboard as an admin.

    `upstream` and `model` add keys to those tables, and `model` may go on with other tables.
    """
    with contextlib.ExitStack() as running:

        def start(upstream: str = "", model: str = "", **options: Any) -> tuple[Replica, Dashboard]:
            config = f"""
                [[upstreams]]
                name = "engine"
                url = "{scripted.url}"
                kind = "compatible"
                {upstream}
                [[models]]
                name = "chat"
                upstreams = ["engine"]
                price = {{ input = 1000, output = 2000 }}
                {model}
            """
            node = Replica(tmp_path / "node", config).start()
            running.enter_context(node.process)
            tab = request.getfixturevalue("open_tab")(node, **options)
            # The page must be gone before its gateway is.
            running.callback(tab.page.close)
            tab.sign_in(TOKEN)
            return node, tab

        yield start
