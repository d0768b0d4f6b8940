"""Write an F16 GGUF file in the shape of Qwen3.5-0.8B, with random weights, to measure speed on.

Usage: random_hybrid.py FILE.gguf
"""

import sys

import gguf
import numpy as np

LAYERS, HIDDEN, FEED_FORWARD, VOCABULARY = 24, 1024, 3584, 248_320
HEADS, KV_HEADS, HEAD_SIZE = 8, 2, 256
DELTA_HEADS, DELTA_SIZE, TAPS = 16, 128, 4


def add_settings(out: gguf.GGUFWriter) -> None:
    out.add_block_count(LAYERS)
    out.add_context_length(262_144)
    out.add_embedding_length(HIDDEN)
    out.add_feed_forward_length(FEED_FORWARD)
    out.add_head_count(HEADS)
    out.add_head_count_kv(KV_HEADS)
    out.add_key_length(HEAD_SIZE)
    out.add_value_length(HEAD_SIZE)
    out.add_layer_norm_rms_eps(1e-6)
    out.add_rope_freq_base(1e7)
    out.add_rope_dimension_count(HEAD_SIZE // 4)
    out.add_rope_dimension_sections([11, 11, 10, 0])
    out.add_ssm_conv_kernel(TAPS)
    out.add_ssm_state_size(DELTA_SIZE)
    out.add_ssm_group_count(DELTA_HEADS)
    out.add_ssm_time_step_rank(DELTA_HEADS)
    out.add_ssm_inner_size(DELTA_HEADS * DELTA_SIZE)
    out.add_full_attention_interval(4)


def add_vocabulary(out: gguf.GGUFWriter) -> None:
    """The bytes as byte-level BPE spells them, numbered words, and an end token."""
    letters = [chr(code) for code in [*range(33, 127), *range(161, 173), *range(174, 324)]]
    words = [f"Ġw{number}" for number in range(VOCABULARY - len(letters) - 2)]
    out.add_tokenizer_model("gpt2")
    out.add_tokenizer_pre("qwen35")
    out.add_token_list([*letters, "Ġw", *words, "<|im_end|>"])
    out.add_token_types([gguf.TokenType.NORMAL] * (VOCABULARY - 1) + [gguf.TokenType.CONTROL])
    out.add_token_merges(["Ġ w"])
    out.add_eos_token_id(VOCABULARY - 1)


def add_weights(out: gguf.GGUFWriter) -> None:
    random = np.random.default_rng(1)

    def matrix(name: str, rows: int, width: int) -> None:
        values = random.standard_normal((rows, width), np.float32) / np.float32(width**0.5)
        out.add_tensor(f"{name}.weight", values.astype(np.float32 if width == TAPS else np.float16))

    def vector(name: str, size: int, value: float = 1.0) -> None:
        out.add_tensor(name, np.full(size, value, np.float32))

    matrix("token_embd", VOCABULARY, HIDDEN)
    vector("output_norm.weight", HIDDEN)
    inner = DELTA_HEADS * DELTA_SIZE
    for number in range(LAYERS):
        layer = f"blk.{number}"
        vector(f"{layer}.attn_norm.weight", HIDDEN)
        vector(f"{layer}.post_attention_norm.weight", HIDDEN)
        matrix(f"{layer}.ffn_gate", FEED_FORWARD, HIDDEN)
        matrix(f"{layer}.ffn_up", FEED_FORWARD, HIDDEN)
        matrix(f"{layer}.ffn_down", HIDDEN, FEED_FORWARD)
        if number % 4 == 3:
            matrix(f"{layer}.attn_q", 2 * HEADS * HEAD_SIZE, HIDDEN)
            matrix(f"{layer}.attn_k", KV_HEADS * HEAD_SIZE, HIDDEN)
            matrix(f"{layer}.attn_v", KV_HEADS * HEAD_SIZE, HIDDEN)
            matrix(f"{layer}.attn_output", HIDDEN, HEADS * HEAD_SIZE)
            vector(f"{layer}.attn_q_norm.weight", HEAD_SIZE)
            vector(f"{layer}.attn_k_norm.weight", HEAD_SIZE)
        else:
            matrix(f"{layer}.attn_qkv", 3 * inner, HIDDEN)
            matrix(f"{layer}.attn_gate", inner, HIDDEN)
            matrix(f"{layer}.ssm_beta", DELTA_HEADS, HIDDEN)
            matrix(f"{layer}.ssm_alpha", DELTA_HEADS, HIDDEN)
            matrix(f"{layer}.ssm_conv1d", 3 * inner, TAPS)
            matrix(f"{layer}.ssm_out", HIDDEN, inner)
            vector(f"{layer}.ssm_a", DELTA_HEADS, -0.1)
            vector(f"{layer}.ssm_dt.bias", DELTA_HEADS, 0.0)
            vector(f"{layer}.ssm_norm.weight", DELTA_SIZE)


if __name__ == "__main__":
    writer = gguf.GGUFWriter(sys.argv[1], "qwen35")
    add_settings(writer)
    add_vocabulary(writer)
    add_weights(writer)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
