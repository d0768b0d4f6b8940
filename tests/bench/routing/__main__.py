"""Runs each router in turn over two cold engines, round after round, and prints the table."""

import argparse
import signal
import sys
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from harness.engines import LlamaCpp
from routing import workload
from routing.adapter import Adapter
from routing.engines import StartEngine, builtin, llama_cpp
from routing.load import converse
from routing.prompts import Prompts
from routing.report import Run, table
from routing.routers import ROUTERS, StartRouter


def main() -> None:
    parser = argparse.ArgumentParser("tests/bench/routing/run TACHO_BINARY", description=__doc__)
    parser.add_argument("--llama-server", type=Path, help="in place of the built-in engine")
    parser.add_argument("--router", choices=ROUTERS, action="append", help="default: all")
    parser.add_argument("--rounds", type=int, choices=range(1, 10), default=2)
    parser.add_argument("--seed", type=int, default=1, help="of the first round")
    options = parser.parse_args()
    # The servers have their own process groups, so only unwinding ends them.
    signal.signal(signal.SIGTERM, signal.default_int_handler)

    engine = partial(llama_cpp, options.llama_server) if options.llama_server else builtin
    runs: dict[str, list[Run]] = {router: [] for router in options.router or ROUTERS}
    for seed in range(options.seed, options.seed + options.rounds):
        conversations = workload.conversations(seed)
        with TemporaryDirectory() as folder, LlamaCpp(Path(folder)) as tokeniser:
            prompts = Prompts(conversations, tokeniser)
        for router, done in runs.items():
            done.append(measure(ROUTERS[router], engine, conversations, prompts))
            print(f"Seed {seed}, {router}: {done[-1]}", file=sys.stderr)
    print(table(runs))


def measure(
    start_router: StartRouter,
    start_engine: StartEngine,
    conversations: list[workload.Conversation],
    prompts: Prompts,
) -> Run:
    with (
        TemporaryDirectory() as folder,
        start_engine(Path(folder, "a"), prompts) as engine_a,
        start_engine(Path(folder, "b"), prompts) as engine_b,
        Adapter(engine_a, prompts) as a,
        Adapter(engine_b, prompts) as b,
        start_router(Path(folder, "router"), [a.url, b.url]) as router,
    ):
        samples = converse(router.client, conversations)
        run = Run(samples, prompts.total - prompts.distinct, [a.chats, b.chats], router.decisions())
    if run.prompt_tokens != prompts.total:
        raise RuntimeError(f"the engines read {run.prompt_tokens} tokens, not {prompts.total}")
    return run


if __name__ == "__main__":
    main()
