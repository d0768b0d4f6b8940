"""Cold engines on one thread each, with room for two thirds of a workload's conversations."""

from collections.abc import Callable
from pathlib import Path

from harness.engines import MODELS, Builtin, Engine, LlamaCpp
from routing.prompts import Prompts

MODEL = "smol"
ROOM = 2 / 3
LLAMA_SLOTS = 2
# Keys and values in F16, for SmolLM2-135M's 30 layers of 3 heads of 64.
KV_BYTES_PER_TOKEN = 2 * 2 * 30 * 3 * 64

StartEngine = Callable[[Path, Prompts], Engine]


def builtin(folder: Path, prompts: Prompts) -> Engine:
    room = ("--kv-tokens", str(round(ROOM * prompts.distinct)))
    return Builtin(folder, MODELS / f"{MODEL}.gguf", "--threads", "1", *room)


def llama_cpp(program: Path, folder: Path, prompts: Prompts) -> Engine:
    """It saves each conversation whole, with a copy of the system prompt, as it leaves a slot."""
    mib = round(ROOM * prompts.last_turns * KV_BYTES_PER_TOKEN / 2**20)
    return LlamaCpp(folder, model=MODEL, slots=LLAMA_SLOTS, cache_mib=mib, program=program)
