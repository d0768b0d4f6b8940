"""Write three tiny random checkpoints and what Transformers computes from them. See README.md."""

import copy
import json
import shutil
from pathlib import Path

import gguf
import tokenizers
import torch
import transformers
from tokenizers import Regex, Tokenizer, decoders, normalizers, pre_tokenizers, processors

HERE = Path(__file__).resolve().parent
STEPS = 12
# The best token leads by this much at every step, so that rounding cannot change the greedy path.
MARGIN = 0.1
GAINS = {"embed_tokens": 4, "lm_head": 4, "o_proj": 0.4}

LLAMA_TEMPLATE = r"""{% macro header(role) %}
{{ '<|start_header_id|>' ~ role ~ '<|end_header_id|>\n\n' }}
{%- endmacro %}
{# A format without directives, so that the prompt is the same every day. #}
{% set today = strftime_now('26 Jul 2024') if strftime_now is defined else 'unknown' %}
{% set has_system = messages[0].role == 'system' %}
{% set turns = messages[1:] if has_system else messages %}
{% if tools and not turns %}
    {{ raise_exception('Tools need a user message to go in.') }}
{% endif %}
{{ bos_token ~ header('system') -}}
{% if tools %}
Environment: ipython
{% endif %}
Cutting Knowledge Date: December 2023
Today Date: {{ today }}

{% if has_system %}{{ messages[0].content | trim }}{% endif %}<|eot_id|>
{%- for turn in turns %}
    {% if turn.tool_calls %}
        {% if turn.tool_calls | length > 1 %}
            {{ raise_exception('This model makes one tool call at a time.') }}
        {% endif %}
        {% set called = turn.tool_calls[0].function %}
        {{- header('assistant') ~ '{"name": "' ~ called.name ~ '", "parameters": ' -}}
        {{ called.arguments | tojson ~ '}' -}}
    {% elif turn.role in ['tool', 'ipython'] %}
        {{- header('ipython') ~ turn.content | tojson -}}
    {% else %}
        {{- header(turn.role) -}}
        {% if tools and loop.index0 == 0 %}
Given the following functions, please respond with a JSON for a function call with its proper
            {{- ' arguments that best answers the given prompt.' }}

Respond in the format {"name": function name, "parameters": dictionary of argument name and its
            {{- ' value}.Do not use variables.' }}

            {% for tool in tools %}
{{ tool | tojson(indent=4) }}

            {% endfor %}
        {% endif %}
        {{- turn.content | trim -}}
    {% endif %}
    {{- '<|eot_id|>' -}}
{% endfor %}
{% if add_generation_prompt %}{{ header('assistant') }}{% endif %}
"""

# Each Qwen template is a head that defines `system` and `speech`, followed by this.
QWEN_BODY = r"""{% set turns = messages[1:] if messages[0].role == 'system' else messages %}
{% if tools %}
<|im_start|>system
    {% if system is not none %}
{{ system }}

    {% endif %}
# Tools

You may call one or more functions to assist with the user query.

You are provided with function signatures within <tools></tools> XML tags:
<tools>
    {% for tool in tools %}
{{ tool | tojson }}
    {% endfor %}
</tools>

For each function call, return a json object with function name and arguments within
    {{- ' <tool_call></tool_call> XML tags:' }}
<tool_call>
{"name": <function-name>, "arguments": <args-json-object>}
</tool_call><|im_end|>
{% elif system is not none %}
<|im_start|>system
{{ system }}<|im_end|>
{% endif %}
{% for turn in turns %}
    {% if turn.role == 'tool' %}
        {% if loop.first or turns[loop.index0 - 1].role != 'tool' %}
<|im_start|>user
        {% endif %}
<tool_response>
{{ turn.content }}
</tool_response>{{ '<|im_end|>' if loop.last or turns[loop.index0 + 1].role != 'tool' else '' }}
    {% elif turn.role == 'assistant' %}
        {% set said = speech(turn, loop.revindex0) %}
<|im_start|>assistant
{{ said -}}
        {% for request in turn.tool_calls or [] %}
            {% if not loop.first or (turn.content and said) %}{{ '\n' }}{% endif %}
<tool_call>
{"name": "{{ request.function.name }}", "arguments": {{ request.function.arguments | tojson }}}
</tool_call>
        {%- endfor %}
<|im_end|>
    {% else %}
<|im_start|>{{ turn.role }}
{{ turn.content }}<|im_end|>
    {% endif %}
{% endfor %}
{% if add_generation_prompt %}
<|im_start|>assistant
{% endif %}
"""

QWEN2_HEAD = r"""{% set system = messages[0].content if messages[0].role == 'system'
    else 'You are Qwen, created by Alibaba Cloud. You are a helpful assistant.' %}
{% macro speech(turn, turns_after) %}{{ turn.content }}{% endmacro %}
"""

QWEN3_HEAD = r"""{% set system = messages[0].content if messages[0].role == 'system' else none %}
{# Only the turns after the user's last question keep their reasoning. #}
{% set latest = namespace(found=false, turns_after=0) %}
{% for turn in messages[::-1] %}
    {% if not latest.found and turn.role == 'user' and not (
        turn.content.startswith('<tool_response>') and turn.content.endswith('</tool_response>')) %}
        {% set latest.found = true %}
        {% set latest.turns_after = loop.index0 %}
    {% endif %}
{% endfor %}
{% macro speech(turn, turns_after) %}
    {% set parts = turn.content.split('</think>') %}
    {% set thought = parts[0].rstrip('\n').split('<think>')[-1] if parts | length > 1 else '' %}
    {% set thought = turn.reasoning_content or thought %}
    {% set answer = parts[-1].lstrip('\n') if parts | length > 1 else turn.content %}
    {% if turns_after < latest.turns_after and (thought or turns_after == 0) %}
<think>
{{ thought.strip('\n') }}
</think>

    {% endif %}
    {{- answer -}}
{% endmacro %}
"""

QWEN3_TAIL = r"""{% if add_generation_prompt
    and enable_thinking is defined and enable_thinking is false %}
<think>

</think>

{% endif %}
"""

STORY = (
    "The keeper of the lighthouse wrote down the weather every morning. On the first day the wind "
    "came from the north, and the boats stayed in the harbour. On the second day it rained, and "
    "she counted 120 gulls on the roof. On the third day the fog was so thick that the ferry "
    "turned back, and the letters that it carried arrived a week late. She didn't mind: there was "
    "oil for the lamp, there were 365 pages in the book, and the sea would still be there.\n\n"
    "When the inspector came in 2024, he asked what the numbers were for. They're for whoever "
    "comes next, she said, and I'll go on writing them until the stairs are too steep."
)
# The repeats earn merges for digits, contractions, white space and characters of several bytes.
CORPUS = [
    STORY,
    "system user assistant function name arguments parameters type string tool call " * 3,
    "It's 2024, I'll say 120 or 123, they're sure I don't. café 東京 🙂\n\n" * 6,
    '{\n    "name": "weather",\n        "type": {"a": "b"}\n}\n' * 4,
]

TOOL = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "Today's météo, if wind < 50 & dry",
        "parameters": {
            "type": "object",
            "properties": {"town": {"type": "string"}, "days": {"type": "integer", "maximum": 7}},
            "required": ["town"],
        },
    },
}


def requests(thinks):
    def turn(role, content, **rest):
        return {"role": role, "content": content, **rest}

    arguments = json.dumps({"town": "L'Haÿ <&> 東京", "days": 2}, ensure_ascii=False)
    function = {"name": "weather", "arguments": arguments}
    call = {"id": "call_1", "type": "function", "function": function}
    thought = "<think>\nIt is about a lighthouse.\n</think>\n\n" if thinks else ""
    awkward = (
        "I'll pay 1234567.89 in 2024, DON'T they're it's?\n\n\tcafe\u0301 or café,  "
        "A\u030angstro\u0308m\r\n東京の天気 🙂👩\u200d🔬 \n"
    )
    return [
        {"messages": [turn("user", "What is the weather in the harbour, Tacho?")]},
        {"messages": [turn("system", "  Be brief.\nDon't guess. "), turn("user", awkward)]},
        {
            "messages": [
                turn("user", "Will it rain?"),
                turn("assistant", None, tool_calls=[call]),
                turn("tool", '{"sky": "clear", "low": "<5 °C"}', tool_call_id="call_1"),
            ],
            "tools": [TOOL],
        },
        {
            "messages": [
                turn("user", STORY),
                turn("assistant", thought + "She keeps a record of the weather."),
                turn("user", "How many gulls were on the roof, and why was the post late?"),
            ],
            **({"chat_template_kwargs": {"enable_thinking": False}} if thinks else {}),
        },
    ]


def split_pattern(digits):
    return (
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
        + digits
        + r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )


def write_json(path, value):
    path.write_text(json.dumps(value, ensure_ascii=False, indent=2) + "\n", encoding="utf-8")


def read_json(path):
    return json.loads(path.read_text(encoding="utf-8"))


def write_tokenizer(folder, spec):
    llama = spec["arch"] == "llama"
    tokenizer = Tokenizer(tokenizers.models.BPE(ignore_merges=llama))
    pattern = Regex(split_pattern(r"\p{N}{1,3}" if llama else r"\p{N}"))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(pattern, "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    if not llama:
        tokenizer.normalizer = normalizers.NFC()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=399 if llama else 400,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(CORPUS, trainer)
    if llama:
        # No merge leads to this word, so only `ignore_merges` finds it.
        data = json.loads(tokenizer.to_str())
        data["model"]["vocab"]["ĠTacho"] = 399
        tokenizer = Tokenizer.from_str(json.dumps(data))
    tokenizer.add_special_tokens(spec["special"])
    tokenizer.add_tokens([tokenizers.AddedToken(t, normalized=False) for t in spec["added"]])
    tokenizer.post_processor = processors.ByteLevel(trim_offsets=False)
    if llama:
        bos = spec["bos"]
        add_bos = processors.TemplateProcessing(
            single=f"{bos} $A",
            pair=f"{bos} $A {bos}:1 $B:1",
            special_tokens=[(bos, tokenizer.token_to_id(bos))],
        )
        tokenizer.post_processor = processors.Sequence([tokenizer.post_processor, add_bos])
    tokenizer.save(str(folder / "tokenizer.json"))

    config = {
        "tokenizer_class": "PreTrainedTokenizerFast" if llama else "Qwen2Tokenizer",
        "bos_token": spec["bos"] if llama else None,
        "eos_token": spec["eos"][0],
        "clean_up_tokenization_spaces": False,
        "model_max_length": 1024,
    }
    if not llama:
        config |= {"add_bos_token": False, "pad_token": "<|endoftext|>", "unk_token": None}
    if spec["arch"] == "qwen3":
        (folder / "chat_template.jinja").write_text(spec["template"], encoding="utf-8")
    else:
        config["chat_template"] = spec["template"]
    write_json(folder / "tokenizer_config.json", config)
    return tokenizer


def render(tokenizer, request):
    messages = copy.deepcopy(request["messages"])
    for message in messages:
        message["content"] = message["content"] or ""
        for call in message.get("tool_calls", []):
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    return tokenizer.apply_chat_template(
        messages,
        tools=request.get("tools"),
        add_generation_prompt=True,
        tokenize=False,
        **request.get("chat_template_kwargs", {}),
    )


def randomise(model, seed, dtype):
    generator = torch.Generator().manual_seed(seed)
    for name, weight in model.named_parameters():
        noise = torch.randn(weight.shape, generator=generator)
        if "norm" in name:
            value = 1 + 0.3 * noise
            if name == "model.norm.weight":
                # With one sign throughout, tied embeddings mostly predict the token just read.
                value[::2] *= -1
        elif name.endswith("bias"):
            value = 0.5 * noise
        else:
            gain = GAINS.get(name.split(".")[-2], 1.25)
            value = gain * noise / weight.shape[1] ** 0.5
        weight.copy_(value.to(dtype))


def log_probabilities(model, ids, last):
    return model(torch.tensor([ids]), use_cache=False).logits[0, -last:].log_softmax(-1)


def continuations(model, prompts, forbidden):
    """Decode each prompt greedily, or give None if these weights would make a poor test."""
    results = []
    for prompt in prompts:
        ids, top5 = [], []
        for _ in range(STEPS):
            values, best = (
                t.tolist() for t in log_probabilities(model, prompt + ids, 1)[0].topk(5)
            )
            if values[0] - values[1] < MARGIN or best[0] in forbidden:
                return None
            ids.append(best[0])
            top5.append([[i, round(v, 4)] for i, v in zip(best, values, strict=True)])
        if len(set(ids)) < STEPS // 2:
            return None
        results.append({"greedy_ids": ids, "top5": top5})
    return results


def load(folder, **overrides):
    config = transformers.AutoConfig.from_pretrained(folder)
    config.rope_parameters |= overrides
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, config=config, dtype=torch.float32, attn_implementation="eager"
    )


def write_gguf(folder, spec, config, model):
    arch, rope = spec["arch"], model.config.rope_parameters
    heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
    out = gguf.GGUFWriter(folder / "model.gguf", arch)
    out.add_type("model")
    out.add_name(folder.name)
    out.add_block_count(config["num_hidden_layers"])
    out.add_context_length(config["max_position_embeddings"])
    out.add_embedding_length(config["hidden_size"])
    out.add_feed_forward_length(config["intermediate_size"])
    out.add_head_count(heads)
    out.add_head_count_kv(kv_heads)
    out.add_rope_freq_base(rope["rope_theta"])
    out.add_layer_norm_rms_eps(config["rms_norm_eps"])
    if "head_dim" in config:
        out.add_key_length(config["head_dim"])
        out.add_value_length(config["head_dim"])
    file_type, matrix_type = {
        "bfloat16": (gguf.LlamaFileType.MOSTLY_BF16, gguf.GGMLQuantizationType.BF16),
        "float16": (gguf.LlamaFileType.MOSTLY_F16, gguf.GGMLQuantizationType.F16),
        "float32": (gguf.LlamaFileType.ALL_F32, gguf.GGMLQuantizationType.F32),
    }[spec["dtype"]]
    out.add_file_type(file_type)
    out.add_quantization_version(gguf.GGML_QUANT_VERSION)
    if arch == "llama":
        out.add_vocab_size(config["vocab_size"])
        out.add_rope_dimension_count(config["head_dim"])
        # What each plain frequency is divided by.
        plain = rope["rope_theta"] ** -(torch.arange(0, config["head_dim"], 2) / config["head_dim"])
        turns = rope["original_max_position_embeddings"] * plain / (2 * torch.pi)
        low, high = rope["low_freq_factor"], rope["high_freq_factor"]
        smooth = ((turns - low) / (high - low)).clamp(0, 1)
        assert smooth[0] == 1 and 0 < smooth[1] < 1 and smooth[-1] == 0
        out.add_tensor("rope_freqs.weight", (1 / ((1 - smooth) / rope["factor"] + smooth)).numpy())

    tokenizer = read_json(folder / "tokenizer.json")
    entries = {i: (t, gguf.TokenType.NORMAL) for t, i in tokenizer["model"]["vocab"].items()}
    for token in tokenizer["added_tokens"]:
        kind = gguf.TokenType.CONTROL if token["special"] else gguf.TokenType.USER_DEFINED
        entries[token["id"]] = (token["content"], kind)
    padded = [
        entries.get(i, (f"[PAD{i}]", gguf.TokenType.UNUSED)) for i in range(config["vocab_size"])
    ]
    tokens = [text for text, _ in padded]
    out.add_tokenizer_model("gpt2")
    out.add_tokenizer_pre("llama-bpe" if arch == "llama" else "qwen2")
    out.add_token_list(tokens)
    out.add_token_types([kind for _, kind in padded])
    out.add_token_merges([" ".join(pair) for pair in tokenizer["model"]["merges"]])
    out.add_bos_token_id(tokens.index(spec["bos"]))
    out.add_eos_token_id(tokens.index(spec["eos"][0]))
    if arch != "llama":
        out.add_pad_token_id(tokens.index("<|endoftext|>"))
    out.add_add_bos_token(arch == "llama")
    out.add_chat_template(spec["template"])

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[arch.upper()], config["num_hidden_layers"])
    for name, weight in model.named_parameters():
        data = weight.detach().numpy()
        if arch == "llama" and name.endswith(("q_proj.weight", "k_proj.weight")):
            count = heads if "q_proj" in name else kv_heads
            data = data.reshape(count, 2, -1, data.shape[1]).swapaxes(1, 2).reshape(data.shape)
        kind = matrix_type if data.ndim == 2 else gguf.GGMLQuantizationType.F32
        target = names.get_name(name, try_suffixes=(".weight", ".bias"))
        out.add_tensor(target, gguf.quantize(data, kind), raw_dtype=kind)
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()


def error(model, case):
    """The largest difference from a case's listed log-probabilities, along its greedy path."""
    rows = log_probabilities(model, case["prompt_ids"] + case["greedy_ids"][:-1], STEPS)
    return max(
        abs(row[i].item() - value)
        for row, top in zip(rows, case["top5"], strict=True)
        for i, value in top
    )


def faults(folder):
    """Yield the model with each of its features switched off in turn."""
    model = load(folder)
    model.model.rotary_emb.inv_freq.zero_()
    yield "RoPE", model
    yield "RoPE base (10,000)", load(folder, rope_theta=10000.0)
    if model.config.rope_parameters["rope_type"] == "llama3":
        yield "RoPE scaling", load(folder, rope_type="default")
        yield "RoPE scaling's middle band", load(folder, high_freq_factor=1.001)
    biases = [f"{x}_proj.bias" for x in "qkv"]
    norms = ["q_norm", "k_norm", "input_layernorm", "post_attention_layernorm", "model.norm"]
    for part in biases + norms:
        model = load(folder)
        weights = [weight for name, weight in model.named_parameters() if part in name]
        for weight in weights:
            weight.fill_(0 if part in biases else 1)
        if weights:
            yield part, model


def make(name, spec):
    folder = HERE / name
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    plain = write_tokenizer(folder, spec)
    eos = [plain.token_to_id(token) for token in spec["eos"]]
    bos = plain.token_to_id(spec["bos"])
    config = {
        "architectures": [spec["arch"].capitalize() + "ForCausalLM"],
        "model_type": spec["arch"],
        "dtype" if "rope_parameters" in spec["config"] else "torch_dtype": spec["dtype"],
        "bos_token_id": bos,
        "eos_token_id": eos if spec["arch"] == "llama" else eos[0],
        "hidden_act": "silu",
        "max_position_embeddings": 1024,
        "num_hidden_layers": 2,
        "vocab_size": plain.get_vocab_size(),
        **spec["config"],
    }
    write_json(folder / "config.json", config)

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    cases = []
    for request in requests(thinks=spec["arch"] == "qwen3"):
        prompt = render(tokenizer, request)
        ids = tokenizer.encode(prompt, add_special_tokens=False)
        assert ids == plain.encode(prompt, add_special_tokens=False).ids
        assert len(ids) + STEPS < 1024
        cases.append({"request": request, "prompt": prompt, "prompt_ids": ids})
    prompts = [case["prompt_ids"] for case in cases]
    assert len(prompts[-1]) > 300

    dtype = getattr(torch, spec["dtype"])
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.from_pretrained(folder), dtype=torch.float32
    )
    forbidden = {*eos, *range(400, config["vocab_size"])}
    for seed in range(1000):
        randomise(model, seed, dtype)
        if continuations(model, prompts, forbidden):
            break
    else:
        raise SystemExit(f"{name}: no seed gives a clear greedy path")
    model.to(dtype).save_pretrained(folder, max_shard_size=spec.get("shard", "1GB"))
    # Transformers writes the newest spelling, whichever it read.
    write_json(folder / "config.json", config)
    write_json(folder / "generation_config.json", {"bos_token_id": bos, "eos_token_id": eos})

    model = load(folder)
    for case, result in zip(cases, continuations(model, prompts, forbidden), strict=True):
        case.update(result)
    made_with = ", ".join(
        f"{package.__name__} {package.__version__}" for package in (transformers, tokenizers, torch)
    )
    lines = ",\n".join(json.dumps(c, ensure_ascii=False, separators=(",", ":")) for c in cases)
    (folder / "expected.json").write_text(
        f'{{"made_with":"{made_with}","cases":[\n{lines}\n]}}\n', encoding="utf-8"
    )
    write_gguf(folder, spec, config, model)

    print(f"{name}: seed {seed}, prompts of {[len(ids) for ids in prompts]} tokens")
    for feature, broken in faults(folder):
        least = min(error(broken, case) for case in cases)
        print(f"  without {feature}: every case is off by at least {least:.2f}")
        assert least > 0.2


QWEN = {
    "special": ["<|endoftext|>", "<|im_start|>", "<|im_end|>"],
    "bos": "<|endoftext|>",
    "eos": ["<|im_end|>", "<|endoftext|>"],
}
SPECS = {
    "llama3": {
        "arch": "llama",
        "dtype": "bfloat16",
        "special": [
            "<|begin_of_text|>",
            "<|end_of_text|>",
            "<|start_header_id|>",
            "<|end_header_id|>",
            "<|eot_id|>",
            "<|eom_id|>",
            "<|python_tag|>",
        ],
        "added": [],
        "bos": "<|begin_of_text|>",
        "eos": ["<|eot_id|>", "<|end_of_text|>", "<|eom_id|>"],
        "template": LLAMA_TEMPLATE,
        "config": {
            "hidden_size": 96,
            "intermediate_size": 64,
            "num_attention_heads": 6,
            "num_key_value_heads": 2,
            "head_dim": 16,
            "attention_bias": False,
            "mlp_bias": False,
            "rms_norm_eps": 1e-5,
            "tie_word_embeddings": False,
            "rope_theta": 500000.0,
            "rope_scaling": {
                "rope_type": "llama3",
                "factor": 8.0,
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
                "original_max_position_embeddings": 64,
            },
        },
    },
    "qwen2": {
        **QWEN,
        "arch": "qwen2",
        "dtype": "float32",
        "shard": "150KB",
        "added": ["<tool_call>", "</tool_call>"],
        "template": QWEN2_HEAD + QWEN_BODY,
        "config": {
            "vocab_size": 416,
            "hidden_size": 56,
            "intermediate_size": 76,
            "num_attention_heads": 7,
            "num_key_value_heads": 1,
            "rms_norm_eps": 1e-6,
            "tie_word_embeddings": True,
            "rope_theta": 1000000.0,
            "sliding_window": 1024,
            "use_sliding_window": False,
        },
    },
    "qwen3": {
        **QWEN,
        "arch": "qwen3",
        "dtype": "float16",
        "added": ["<tool_call>", "</tool_call>", "<think>", "</think>"],
        "template": QWEN3_HEAD + QWEN_BODY + QWEN3_TAIL,
        "config": {
            "hidden_size": 64,
            "intermediate_size": 96,
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
            "head_dim": 32,
            "attention_bias": False,
            "rms_norm_eps": 1e-6,
            "tie_word_embeddings": True,
            "rope_parameters": {"rope_type": "default", "rope_theta": 1000000.0},
            "layer_types": ["full_attention", "full_attention"],
            "sliding_window": None,
            "use_sliding_window": False,
        },
    },
}

if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    transformers.logging.disable_progress_bar()
    for name, spec in SPECS.items():
        make(name, spec)
