"""Write real-weights.json: what Transformers computes in 32-bit floats from published models."""

import json
from pathlib import Path
from typing import Any

import torch
import transformers

GENERATORS = [
    "ibm-granite/granite-3.1-1b-a400m-instruct",
    "ibm-granite/granite-4.0-350m",
    "HuggingFaceTB/SmolLM3-3B",
]
# Each of these takes the mean of its rows.
EMBEDDERS = [
    "sentence-transformers/all-MiniLM-L6-v2",
    "intfloat/e5-small-v2",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
]
CROSS_ENCODER = "cross-encoder/ms-marco-MiniLM-L6-v2"

# SmolLM3's template writes the date, unless it is told to leave the system message as it is.
MESSAGES = [
    {"role": "system", "content": "/system_override /no_think Answer in one sentence."},
    {"role": "user", "content": "Why does a lighthouse in Kraków (東京?) need 120 lamps?"},
]
STEPS = 10
QUERY = "How many gulls were on the roof?"
TEXTS = [
    "She counted 120 gulls on the roof of the lighthouse.",
    "Die Fähre kehrte im Nebel um. 東京の天気は晴れ 🙂",
    "The keeper wrote down the weather every morning, and the boats stayed in the harbour. " * 6,
]


def load(model: str, kind: Any) -> tuple[Any, Any]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    return tokenizer, kind.from_pretrained(model, dtype=torch.float32).eval()


def rounded(values: Any) -> list[float]:
    return [round(float(value), 5) for value in values]


def generated(name: str) -> dict[str, Any]:
    tokenizer, model = load(name, transformers.AutoModelForCausalLM)
    prompt = tokenizer.apply_chat_template(
        MESSAGES, add_generation_prompt=True, return_tensors="pt"
    )
    reply = model.generate(
        **prompt,
        max_new_tokens=STEPS,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
    )
    tops = [logits[0].log_softmax(-1).topk(5) for logits in reply.logits]
    return {
        "prompt_tokens": prompt["input_ids"].shape[1],
        "top5": [list(zip(top.indices.tolist(), rounded(top.values), strict=True)) for top in tops],
    }


def embedded(name: str) -> dict[str, Any]:
    tokenizer, model = load(name, transformers.AutoModel)
    inputs = [tokenizer(text, return_tensors="pt") for text in TEXTS]
    means = torch.cat([model(**each).last_hidden_state.mean(1) for each in inputs])
    return {
        "tokens": sum(each["input_ids"].shape[1] for each in inputs),
        "embeddings": [rounded(row) for row in torch.nn.functional.normalize(means)],
    }


def ranked(name: str) -> dict[str, Any]:
    tokenizer, model = load(name, transformers.AutoModelForSequenceClassification)
    inputs = [tokenizer(QUERY, text, return_tensors="pt") for text in TEXTS]
    return {
        "tokens": sum(each["input_ids"].shape[1] for each in inputs),
        "scores": rounded(model(**each).logits for each in inputs),
    }


if __name__ == "__main__":
    with torch.no_grad():
        reference = {
            "transformers": transformers.__version__,
            "messages": MESSAGES,
            "query": QUERY,
            "texts": TEXTS,
            "generators": {name: generated(name) for name in GENERATORS},
            "embedders": {name: embedded(name) for name in EMBEDDERS},
            "cross_encoders": {CROSS_ENCODER: ranked(CROSS_ENCODER)},
        }
    text = json.dumps(reference, ensure_ascii=False, separators=(",", ":"))
    Path(__file__).with_name("real-weights.json").write_text(text + "\n", encoding="utf-8")
