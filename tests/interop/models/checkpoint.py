"""Reads a Hugging Face checkpoint and writes a GGUF file, without PyTorch."""

import json
import struct
from collections.abc import Iterator
from pathlib import Path

import gguf
import numpy as np
from huggingface_hub import snapshot_download
from numpy.typing import NDArray

Tensor = NDArray[np.float32]


def locate(model: str) -> Path:
    if Path(model).is_dir():
        return Path(model)
    needed = ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]
    return Path(snapshot_download(model, allow_patterns=needed))


def weights(folder: Path) -> Iterator[tuple[str, Tensor]]:
    raw = np.memmap(folder / "model.safetensors", dtype=np.uint8, mode="r")
    (header_len,) = struct.unpack("<Q", raw[:8].tobytes())
    header = json.loads(raw[8 : 8 + header_len].tobytes())
    header.pop("__metadata__", None)
    for name, info in header.items():
        # Older BERT checkpoints store this constant among their weights.
        if name.endswith(".position_ids"):
            continue
        start, end = (8 + header_len + offset for offset in info["data_offsets"])
        if info["dtype"] == "BF16":
            values = (raw[start:end].view(np.uint16).astype(np.uint32) << 16).view(np.float32)
        elif info["dtype"] == "F32":
            values = raw[start:end].view(np.float32)
        else:
            raise ValueError(f"{name}: expected BF16 or F32, found {info['dtype']}")
        yield name, values.reshape(info["shape"])


def gguf_name(names: gguf.TensorNameMap, name: str) -> str:
    found = names.get_name(name, try_suffixes=(".weight", ".bias"))
    if found is None:
        raise ValueError(f"{name}: GGUF has no name for this tensor")
    return found


def finish(out: gguf.GGUFWriter) -> None:
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()
