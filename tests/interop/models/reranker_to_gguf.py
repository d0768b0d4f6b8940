"""Write a BERT cross-encoder as a GGUF that `llama-server --rerank` can serve.

python reranker_to_gguf.py cross-encoder/ms-marco-MiniLM-L6-v2 reranker.gguf
"""

import json
import sys
from pathlib import Path

import gguf

import checkpoint

# llama.cpp ranks with dense, tanh, dense, which is BERT's pooler followed by its classifier.
HEAD = {
    "pooler.dense.weight": "cls.weight",
    "pooler.dense.bias": "cls.bias",
    "classifier.weight": "cls.output.weight",
    "classifier.bias": "cls.output.bias",
}


def add_tokenizer(out: gguf.GGUFWriter, folder: Path) -> None:
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    vocab = tokenizer["model"]["vocab"]
    special = {token["content"] for token in tokenizer["added_tokens"] if token["special"]}
    tokens = sorted(vocab, key=vocab.get)

    def respell(token: str) -> str:
        """WordPiece marks the pieces that continue a word; llama.cpp marks those that begin one."""
        if token in special:
            return token
        return token.removeprefix("##") if token.startswith("##") else f"\u2581{token}"

    out.add_tokenizer_model("bert")
    out.add_token_list([respell(token) for token in tokens])
    out.add_token_types(
        [gguf.TokenType.CONTROL if t in special else gguf.TokenType.NORMAL for t in tokens]
    )
    out.add_bos_token_id(vocab["[CLS]"])
    out.add_eos_token_id(vocab["[SEP]"])
    out.add_sep_token_id(vocab["[SEP]"])
    out.add_unk_token_id(vocab["[UNK]"])
    out.add_pad_token_id(vocab["[PAD]"])
    out.add_add_eos_token(True)
    out.add_add_sep_token(False)


def main(model: str, target: str) -> None:
    folder = checkpoint.locate(model)
    config = json.loads((folder / "config.json").read_text())

    out = gguf.GGUFWriter(target, "bert")
    out.add_name(model)
    out.add_file_type(gguf.LlamaFileType.ALL_F32)
    out.add_context_length(config["max_position_embeddings"])
    out.add_embedding_length(config["hidden_size"])
    out.add_block_count(config["num_hidden_layers"])
    out.add_feed_forward_length(config["intermediate_size"])
    out.add_head_count(config["num_attention_heads"])
    out.add_layer_norm_eps(config["layer_norm_eps"])
    out.add_token_type_count(config["type_vocab_size"])
    out.add_causal_attention(False)
    out.add_pooling_type(gguf.PoolingType.RANK)
    add_tokenizer(out, folder)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.BERT, config["num_hidden_layers"])
    for full_name, weight in checkpoint.weights(folder):
        name = full_name.removeprefix("bert.")
        out.add_tensor(HEAD.get(name) or checkpoint.gguf_name(names, name), weight)
    checkpoint.finish(out)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
