"""Fetches real tokenisers, and records the ids and the prompts that Transformers makes.

Usage: expect.py FOLDER, where FOLDER/llama.cpp has llama.cpp's `models`.
"""

import json
import shutil
import sys
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download
from jinja2 import TemplateError
from transformers import AutoTokenizer
from transformers.utils.chat_template_utils import _compile_jinja_template

# Each encoder, with the vocabulary of llama.cpp's that has the same tokens.
ENCODERS = {
    "sentence-transformers/all-MiniLM-L6-v2": "bert-bge",
    "intfloat/e5-small-v2": None,
    "cross-encoder/ms-marco-MiniLM-L6-v2": None,
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2": None,
    "FacebookAI/xlm-roberta-base": "nomic-bert-moe",
}
# Each generator, with the name that a GGUF file gives its pre-tokeniser. Granite 3's is
# `refact`, which llama.cpp's own tests cover.
GENERATORS = {
    "ibm-granite/granite-3.1-1b-a400m-instruct": None,
    "ibm-granite/granite-4.0-350m": "dbrx",
    "HuggingFaceTB/SmolLM3-3B": "smaug-bpe",
}
MORE_TEXTS = [
    "a [SEP] b </s> c<|end_of_text|>",
    "\ufb01 \u2460 e\u0301 \u00a0x\u200b\x07",
    "x" * 120,
]


def as_gguf(path: Path, pre_tokenizer: str) -> dict[str, Any]:
    """The metadata that a GGUF file would have for a byte-level tokeniser."""
    document = json.loads(path.read_text())
    added = {token["id"]: token for token in document["added_tokens"]}
    tokens = {number: text for text, number in document["model"]["vocab"].items()}
    tokens |= {number: token["content"] for number, token in added.items()}
    numbers = range(len(tokens))
    merges = document["model"]["merges"]
    return {
        "model": "gpt2",
        "pre": pre_tokenizer,
        "tokens": [tokens[number] for number in numbers],
        "token_type": [
            4 - added[number]["special"] if number in added else 1 for number in numbers
        ],
        "merges": [merge if isinstance(merge, str) else " ".join(merge) for merge in merges],
    }


def record_ids(folder: Path) -> None:
    texts = (
        (folder / "llama.cpp/ggml-vocab-qwen35.gguf.inp")
        .read_text()
        .split("\n__ggml_vocab_test__\n")
    )
    texts += MORE_TEXTS
    models = {}
    for repository in ENCODERS | GENERATORS:
        name = repository.split("/")[1]
        path = folder / name / "tokenizer.json"
        path.parent.mkdir(exist_ok=True)
        shutil.copyfile(hf_hub_download(repository, "tokenizer.json"), path)
        tokenizer: Any = AutoTokenizer.from_pretrained(repository)
        model = {
            "size": len(tokenizer),
            "texts": [[text, tokenizer(text).input_ids] for text in texts],
            "pairs": [],
        }
        if repository in GENERATORS:
            if pre_tokenizer := GENERATORS[repository]:
                model["gguf"] = as_gguf(path, pre_tokenizer)
            (folder / f"templates/{name}.jinja").write_text(tokenizer.chat_template)
        else:
            model["llama.cpp"] = ENCODERS[repository]
            for query, document in [("Who's there?", "Nobody, 日本."), ("a", texts[-5])]:
                pair = tokenizer(query, document, return_token_type_ids=True)
                model["pairs"].append(
                    [query, document, [pair.input_ids, pair.token_type_ids.count(0)]]
                )
        models[name] = model
    (folder / "ids.json").write_text(json.dumps(models))


def chats() -> list[dict[str, Any]]:
    properties = {
        "city": {"type": "string", "description": "Its name"},
        "unit": {"type": "string", "enum": ["C", "F"], "default": "C"},
        "days": {"type": "array", "items": {"type": "integer"}},
        "place": {"type": "object", "properties": {"lat": {"type": "number"}}},
        "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    }
    parameters = {"type": "object", "properties": properties, "required": ["city"]}
    function = {"name": "weather", "description": "It's <b>日本</b>", "parameters": parameters}
    tools = [{"type": "function", "function": function}]
    arguments = {
        "city": '"Ōsaka"\n',
        "days": [1, 2],
        "place": {"lat": 0.5},
        "note": None,
        "ok": True,
    }
    call = {
        "id": "abcdefgh0",
        "type": "function",
        "function": {"name": "weather", "arguments": arguments},
    }
    system = {"role": "system", "content": "Be brief."}
    user = {"role": "user", "content": " Hi\n"}
    thought = {"reasoning_content": "Hm.", "thinking": "Hm."}
    answer = {"role": "assistant", "content": "Hello.", **thought}
    calling = {"role": "assistant", "content": "", "tool_calls": [call], **thought}
    result = {"role": "tool", "tool_call_id": "abcdefgh0", "content": '{"snow": true}'}
    reasons = {"enable_thinking": True, "thinking": True, "reasoning_effort": "high"}
    return [
        {"messages": [user], "tools": None, "variables": reasons},
        {
            "messages": [system, user, answer, user],
            "tools": None,
            "variables": {"enable_thinking": False},
        },
        {"messages": [system, user, calling, result], "tools": tools, "variables": {}},
        {"messages": [user, calling, result, answer, user], "tools": tools, "variables": reasons},
    ]


def prompt(template: str, chat: dict[str, Any]) -> str | None:
    """What `apply_chat_template` gives, but on a fixed day. `None` if the template refuses."""
    try:
        return _compile_jinja_template(template).render(
            messages=chat["messages"],
            tools=chat["tools"],
            documents=None,
            add_generation_prompt=True,
            bos_token="",
            eos_token="</s>",
            strftime_now=lambda _: "2026-01-02",
            **chat["variables"],
        )
    except (TemplateError, TypeError, ValueError):
        return None


def record_prompts(folder: Path) -> None:
    prompts = {
        path.stem: [chat | {"prompt": prompt(path.read_text(), chat)} for chat in chats()]
        for path in (folder / "templates").glob("*.jinja")
    }
    (folder / "prompts.json").write_text(json.dumps(prompts))


if __name__ == "__main__":
    files = Path(sys.argv[1])
    shutil.copytree(files / "llama.cpp/templates", files / "templates", dirs_exist_ok=True)
    record_ids(files)
    record_prompts(files)
