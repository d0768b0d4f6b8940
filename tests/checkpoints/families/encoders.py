"""Write tiny random embedding and reranking models. See ../README.md."""

import base64
import json
import shutil
import sys
from pathlib import Path
from typing import Any

import generators
import torch
import transformers
from tiny import HERE, convert, randomise, write_json
from tokenizers import Tokenizer, processors

QUERY = "How many gulls were on the roof?"
TEXTS = [
    "She counted 120 gulls on the roof.",
    "Café",
    "The keeper of the lighthouse wrote down the weather every morning, and the boats stayed.",
]
LETTERS = "abcdefghijklmnopqrstuvwxyz0123456789.,?"
WORDS = ["the", "gulls", "roof", "on", "keep", "light", "of", "were"]

# Each folder's class, and its pooling as Sentence Transformers names it.
FAMILIES = {
    "bert": ("BertModel", "mean_tokens"),
    "bert-reranker": ("BertForSequenceClassification", None),
    "xlmr": ("XLMRobertaModel", "cls_token"),
    "xlmr-reranker": ("XLMRobertaForSequenceClassification", None),
    "qwen3-embedding": ("Qwen3Model", "lasttoken"),
}


def write_tokenizer(name: str, folder: Path) -> Any:
    if name.startswith("bert"):
        pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *LETTERS, *WORDS]
        pieces += [f"##{piece}" for piece in [*LETTERS, "er", "house"]]
        vocabulary = {piece: number for number, piece in enumerate(pieces)}
        transformers.BertTokenizer(vocab=vocabulary).save_pretrained(folder)
    elif name.startswith("xlmr"):
        scored = [(piece, 0.0) for piece in ["<s>", "<pad>", "</s>", "<unk>"]]
        scored += [(piece, -5.0) for piece in f"▁{LETTERS}CHSTé"]
        scored += [(f"▁{word}", -6.0) for word in WORDS]
        transformers.XLMRobertaTokenizer(vocab=[*scored, ("<mask>", 0.0)]).save_pretrained(folder)
        # The converter needs SentencePiece's table of normalisations. This one changes nothing.
        saved = json.loads((folder / "tokenizer.json").read_text())
        table = base64.b64encode((1024).to_bytes(4, "little") + bytes(1025)).decode()
        saved["normalizer"] = {"type": "Precompiled", "precompiled_charsmap": table}
        write_json(folder / "tokenizer.json", saved)
    else:
        generators.write_tokenizer(folder)
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        tokenizer.post_processor = processors.TemplateProcessing(
            single="$A <|endoftext|>", special_tokens=[("<|endoftext|>", 257)]
        )
        tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    return transformers.AutoTokenizer.from_pretrained(folder)


def write_modules(folder: Path, pooling: str) -> None:
    kinds = {"": "Transformer", "1_Pooling": "Pooling", "2_Normalize": "Normalize"}
    modules = [
        {"path": path, "type": f"sentence_transformers.models.{kind}"}
        for path, kind in kinds.items()
    ]
    write_json(folder / "modules.json", modules)
    write_json(folder / "1_Pooling/config.json", {f"pooling_mode_{pooling}": True})


def write(name: str) -> None:
    class_name, pooling = FAMILIES[name]
    folder = HERE / name
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    tokenizer = write_tokenizer(name, folder)
    model_class = getattr(transformers, class_name)
    settings = {**generators.COMMON, "head_dim": 16}
    if "qwen3" not in name:
        settings = {key: settings[key] for key in list(settings)[:5]}
        settings |= {"vocab_size": len(tokenizer), "intermediate_size": 64, "num_labels": 1}
        settings |= {"max_position_embeddings": 130 if "xlmr" in name else 128}
        settings |= {"type_vocab_size": 1 if "xlmr" in name else 2}
    model = model_class(model_class.config_class(**settings)).eval()
    randomise(model, 1.0)
    model.save_pretrained(folder, state_dict={k: v.half() for k, v in model.state_dict().items()})

    expected: dict[str, Any] = {"texts": TEXTS}
    if pooling:
        write_modules(folder, pooling)
        inputs = [tokenizer(text, return_tensors="pt") for text in TEXTS]
        rows = [model(**each).last_hidden_state[0] for each in inputs]
        pool = {"mean_tokens": slice(None), "cls_token": slice(1), "lasttoken": slice(-1, None)}
        pooled = torch.stack([each[pool[pooling]].mean(0) for each in rows])
        expected["embeddings"] = (
            torch.nn.functional.normalize(pooled).double().round(decimals=6).tolist()
        )
    else:
        inputs = [tokenizer(QUERY, text, return_tensors="pt") for text in TEXTS]
        expected |= {"query": QUERY, "logits": [float(model(**each).logits) for each in inputs]}
    expected["tokens"] = [each["input_ids"].shape[1] for each in inputs]
    write_json(folder / "expected.json", expected)
    convert(folder, keeps_vocabulary="qwen3" not in name)


if __name__ == "__main__":
    with torch.no_grad():
        for family in sys.argv[1:] or FAMILIES:
            write(family)
