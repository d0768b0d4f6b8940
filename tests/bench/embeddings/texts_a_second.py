"""Prints how many texts each engine embeds in a second, on two threads. The engines take turns."""

import random
import signal
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import httpx2
import numpy as np
import onnxruntime  # type: ignore[import-not-found]
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from harness.engines import Engine
from harness.gateway import Gateway
from harness.process import free_port

Embed = Callable[[list[str]], object]

ONNX_MODEL = "Xenova/all-MiniLM-L6-v2"
THREADS = 2
ROUNDS = 5
TEXTS, IN_A_REQUEST = 256, 32

# llama.cpp is run with each of these, and its best figure counts.
LLAMA_FLAGS = [
    "--flash-attn on --parallel 8",
    "--flash-attn on --parallel 1",
    "--flash-attn off --parallel 1",
]


def make_texts(tokenizer: Tokenizer) -> list[str]:
    """From 20 to 110 words of one token each."""
    pieces = [tokenizer.id_to_token(number) or "" for number in range(2000, 12_000)]
    words = [piece for piece in pieces if piece.isalpha()]
    chance = random.Random(1)
    return [" ".join(chance.choices(words, k=chance.randint(20, 110))) for _ in range(TEXTS)]


def over_http(base_url: str, key: str, model: str, texts: list[str]) -> object:
    request = {"model": model, "input": texts, "encoding_format": "base64"}
    headers = {"authorization": f"Bearer {key}"}
    reply = httpx2.post(f"{base_url}/embeddings", json=request, headers=headers, timeout=120)
    return reply.raise_for_status().json()["data"][len(texts) - 1]


def in_onnx_runtime(file: str, tokenizer: Tokenizer) -> Embed:
    """In this process, and a text at a time, which spares it the padding of a batch."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    session = onnxruntime.InferenceSession(hf_hub_download(ONNX_MODEL, f"onnx/{file}"), options)

    def embed(text: str) -> object:
        ids = np.array([tokenizer.encode(text).ids])
        inputs = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
        return session.run(None, inputs)[0].mean(1)

    return lambda texts: [embed(text) for text in texts]


def start_engines(stack: ExitStack, llama_server: str, file: Path) -> list[Embed]:
    """Tacho with its gateway, and then each setting of llama.cpp."""
    folder = Path(stack.enter_context(TemporaryDirectory()))
    flags = ["--model", str(file), "--device", "cpu", "--engine-threads", str(THREADS)]
    gateway = stack.enter_context(Gateway(folder / "tacho", file.stem, *flags))
    engines: list[Embed] = [partial(over_http, gateway.base_url, gateway.key, file.stem)]
    for number, variant in enumerate(LLAMA_FLAGS):
        port = free_port()
        command: list[str | Path] = [
            *(llama_server, "--model", file, "--embedding", "--threads", str(THREADS)),
            *("--host", "127.0.0.1", "--port", str(port), "--offline"),
            *("--ctx-size", "4096", "--cache-ram", "0", *variant.split()),
        ]
        llama = stack.enter_context(LlamaEmbedding(command, folder / str(number), {}, port))
        engines.append(partial(over_http, f"{llama.url}/v1", "none", llama.model))
    return engines


class LlamaEmbedding(Engine):
    kind = "llama.cpp"
    model = "any"
    ready_path = "/health"


def median_rates(engines: list[Embed], texts: list[str]) -> list[float]:
    def rate(embed: Embed) -> float:
        started = time.perf_counter()
        for first in range(0, TEXTS, IN_A_REQUEST):
            embed(texts[first : first + IN_A_REQUEST])
        return TEXTS / (time.perf_counter() - started)

    rounds = [[rate(embed) for embed in engines] for _ in range(ROUNDS)]
    return [median(rates) for rates in zip(*rounds, strict=True)]


def main(llama_server: str, *files: str) -> None:
    # The servers have their own process groups, so only unwinding ends them.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    onnxruntime.disable_telemetry_events()
    tokenizer = Tokenizer.from_file(hf_hub_download(ONNX_MODEL, "tokenizer.json"))
    tokenizer.no_padding()
    texts = make_texts(tokenizer)
    onnx = [in_onnx_runtime(file, tokenizer) for file in ["model.onnx", "model_quantized.onnx"]]
    print("| File | llama.cpp | Tacho | Ratio | ONNX Runtime, F32 | Its own int8 |")
    print("|---|--:|--:|--:|--:|--:|")
    for file in map(Path, files):
        with ExitStack() as stack:
            engines = start_engines(stack, llama_server, file.resolve())
            ours, *theirs, floats, integers = median_rates([*engines, *onnx], texts)
        ratio = ours / max(theirs)
        print(f"| {file.stem} | {max(theirs):.1f} | {ours:.1f} | {ratio:.2f} |", end=" ")
        print(f"{floats:.1f} | {integers:.1f} |")


if __name__ == "__main__":
    main(*sys.argv[1:])
