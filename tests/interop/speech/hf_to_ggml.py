"""Converts a Whisper checkpoint from Hugging Face to the file that whisper.cpp reads.

Usage: hf_to_ggml.py MODEL OUTPUT

The file has a magic number, the model's sizes, the mel filters, the vocabulary and the tensors,
in that order. Every number is little-endian.
"""

import json
import struct
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from checkpoint import Tensor, locate, weights

MAGIC = 0x67676D6C
F32, F16 = 0, 1
SIZES = [
    "vocab_size",
    *("max_source_positions", "d_model", "encoder_attention_heads", "encoder_layers"),
    *("max_target_positions", "d_model", "decoder_attention_heads", "decoder_layers"),
    "num_mel_bins",
]
SAMPLE_RATE = 16_000
WINDOW = 400

# Applied in this order, so a name comes before any that is a part of it.
RENAMES = {
    "model.": "",
    "embed_positions.weight": "positional_embedding",
    "embed_tokens": "token_embedding",
    "encoder.layer_norm": "encoder.ln_post",
    "decoder.layer_norm": "decoder.ln",
    "layers": "blocks",
    "final_layer_norm": "mlp_ln",
    "_layer_norm": "_ln",
    "self_attn": "attn",
    "encoder_attn": "cross_attn",
    "q_proj": "query",
    "k_proj": "key",
    "v_proj": "value",
    "out_proj": "out",
    "fc1": "mlp.0",
    "fc2": "mlp.2",
}


def integers(*values: int) -> bytes:
    return struct.pack(f"<{len(values)}i", *values)


def mel_filters(count: int) -> Tensor:
    """Triangles of equal area on Slaney's scale: linear to 1 kHz, which is 15, then logarithmic."""
    step = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(SAMPLE_RATE / 2 / 1000) / step, count + 2)
    corners = np.where(mels < 15, mels * 1000 / 15, 1000 * np.exp(step * (mels - 15)))
    bins = np.fft.rfftfreq(WINDOW, 1 / SAMPLE_RATE)
    triangles = np.lib.stride_tricks.sliding_window_view(corners, 3)
    rows = [np.interp(bins, it, [0, 2 / (it[2] - it[0]), 0]) for it in triangles]
    return np.array(rows, dtype=np.float32)


def vocabulary(folder: Path) -> list[bytes]:
    """The tokens of text. whisper.cpp names the special ones itself."""
    # The tokeniser spells a byte that is not a visible character as one from U+0100 on.
    visible = [it for it in range(256) if chr(it).isprintable() and it != ord(" ")]
    hidden = [it for it in range(256) if it not in visible]
    byte_of = {chr(it): it for it in visible} | {chr(256 + n): it for n, it in enumerate(hidden)}
    ids: dict[str, int] = json.loads((folder / "tokenizer.json").read_bytes())["model"]["vocab"]
    return [bytes(byte_of[it] for it in token) for token in sorted(ids, key=ids.__getitem__)]


def tensor(name: str, values: Tensor) -> bytes:
    for old, new in RENAMES.items():
        name = name.replace(old, new)
    kind = F16 if values.ndim > 1 and name.endswith(".weight") else F32
    if name.startswith("encoder.conv") and name.endswith(".bias"):
        values = values.reshape(-1, 1)
    header = integers(values.ndim, len(name), kind, *reversed(values.shape))
    return header + name.encode() + values.astype("<f2" if kind == F16 else "<f4").tobytes()


def pieces(folder: Path) -> Iterator[bytes]:
    config = json.loads((folder / "config.json").read_bytes())
    yield integers(MAGIC, *(config[size] for size in SIZES), F16)
    filters = mel_filters(config["num_mel_bins"])
    yield integers(*filters.shape) + filters.astype("<f4").tobytes()
    tokens = vocabulary(folder)
    yield integers(len(tokens)) + b"".join(integers(len(it)) + it for it in tokens)
    for name, values in weights(folder):
        yield tensor(name, values)


if __name__ == "__main__":
    model, output = sys.argv[1:]
    with Path(output).open("wb") as file:
        file.writelines(pieces(locate(model)))
