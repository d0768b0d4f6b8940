"""Prints how LiteLLM itself stores the keys given as arguments, and when it next resets budgets."""

import datetime
import importlib
import json
import os
import sys

# Otherwise it fetches its price file as it is imported.
os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"

durations = importlib.import_module("litellm.litellm_core_utils.duration_parser")
proxy = importlib.import_module("litellm.proxy._types")

now = datetime.datetime.now(datetime.UTC)
resets = {
    duration: durations.get_next_standardized_reset_time(duration, now, "UTC").isoformat()
    for duration in ("1d", "7d", "30d", "14d")
}
print(
    json.dumps({"tokens": {key: proxy.hash_token(key) for key in sys.argv[1:]}, "resets": resets})
)
