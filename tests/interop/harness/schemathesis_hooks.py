"""Tells schemathesis of the rules between query parameters, which OpenAPI has no way to state."""

from typing import Any

import schemathesis


@schemathesis.hook
def filter_case(_context: schemathesis.HookContext, case: schemathesis.Case[Any]) -> bool:
    query = case.query or {}
    if "minutes" in query and ("from" in query or "to" in query):
        return False
    groupings = [it.strip() for it in str(query.get("group_by", "")).split(",")]
    return not (query.get("format") == "focus" and {"tag", "session"} & set(groupings))
