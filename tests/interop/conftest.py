"""Engines last for the whole run. Each test gets its own gateway, and so an empty ledger."""

import signal
from collections.abc import Callable, Iterator
from pathlib import Path

import pytest

from harness.cluster import Cluster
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
