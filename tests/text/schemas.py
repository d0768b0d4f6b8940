"""Writes `schemas.json`: Pydantic's and Zod's schemas, each with a valid and an invalid value.

Run it with the Python and Node of tests/interop, and that folder's full path as its argument.
"""

import datetime
import decimal
import enum
import json
import subprocess
import sys
import uuid
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, HttpUrl, SecretStr, create_model


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int = 9


class Dog(BaseModel):
    kind: Literal["dog"]
    name: str


class Tree(BaseModel):
    name: str
    children: list["Tree"]
    parent: "Tree" = Field(None, description="The tree above")


class Colour(enum.Enum):
    RED = "red"


PET = Annotated[Cat | Dog, Field(discriminator="kind")]
CASES = {
    "optional": (int | None, None, "a"),
    "bounded": (Annotated[float, Field(gt=0, le=1e30, examples=[1], deprecated=True)], 0.5, -1),
    "enum": (Colour, "red", "blue"),
    "union": (PET, {"kind": "dog", "name": "Rex"}, {"kind": "dog"}),
    "tree": (
        Tree,
        {"name": "a", "children": [], "parent": {"name": "b", "children": []}},
        {"name": "a"},
    ),
    "tuple": (tuple[str, bool], ["a", True], ["a"]),
    "dict": (dict[str, Any], {"a": [1]}, []),
    "keyed": (dict[Colour, int], {"red": 1}, {"blue": 1}),
    "datetime": (datetime.datetime, "2026-01-02T03:04:05Z", "noon"),
    "timedelta": (datetime.timedelta, "P1DT2H", "long"),
    "decimal": (decimal.Decimal, 1.5, []),
    "uuid": (uuid.UUID, "123e4567-e89b-42d3-a456-426614174000", "123"),
    "url": (HttpUrl, "https://example.com/", "no url"),
    "path": (Path, "/a/b", 1),
    "bytes": (bytes, "abc", 1),
    "secret": (SecretStr, "abc", 1),
    "pattern": (Annotated[str, Field(pattern=r"^\d{3}-\w+$", max_length=8)], "123-a", "123-abcde"),
}

here = Path(__file__).parent
cases = json.loads(subprocess.check_output(["node", here / "schemas.mjs", sys.argv[1]]))
for name, (kind, valid, invalid) in CASES.items():
    schema = create_model("Reply", value=(kind, ...)).model_json_schema()
    cases[f"pydantic: {name}"] = {"schema": schema, "valid": valid, "invalid": invalid}
lines = (f"{json.dumps(name)}: {json.dumps(case)}" for name, case in cases.items())
(here / "schemas.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
