"""Write jinja.json: what Transformers renders for templates that depend on Python's ways."""

import json
from pathlib import Path

from transformers.utils.chat_template_utils import render_jinja_template

VARIABLES = {
    "nothing": None,
    "flag": True,
    "text": "é🙂",
    "types": ["string", "null"],
    "schema": {"z": [1, 2.0, 1e-5, 1.5e16], "items": {}, "a": [None, False, "é🙂\x7f"]},
    "awkward": ["it's", 'a "b"', "'\"", "\\\n\t\x01\xa0\u2028"],
}
SUBJECTS = ["tools", "nothing", "missing", "flag", "7", "text", "types", "types[1:]", "schema"]
TEMPLATES = [
    *(
        " ".join(f"{{{{ {subject} is {test} }}}}" for subject in SUBJECTS)
        for test in ["iterable", "sequence", "mapping", "number", "string", "none", "defined"]
    ),
    "{% if tools is iterable and tools | length > 0 %}tools{% else %}no tools{% endif %}",
    "{{ missing | length }} {{ missing | count }} {{ missing | items | list }} {{ documents }}",
    "{{ nothing }} {{ flag }} {{ missing }} {{ missing | string }} {{ schema.z[2] }}",
    "{{ types }} {{ types | string }} {{ '<' ~ types }} {{ ['a', {'b': none}] }} {{ types[:1] }}",
    "{{ schema }} {{ awkward }} {{ [types, 1] | join(';') }}",
    "{{ types[-1] }} {{ types + ['x'] }} {{ 'null' in types }} {{ types == ['string', 'null'] }}",
    "{% for key, value in schema.items() %}{{ key }}{% endfor %} {{ 'a' in schema }}",
    "{{ schema | tojson }} {{ awkward | tojson }} {{ '<&>' | tojson }}",
    "{{ schema | tojson(indent=2) }} {{ types | tojson(indent='\t', separators=(';', '=')) }}",
    "{{ schema | tojson(sort_keys=true, separators=(',', ':')) }}",
    "{{ schema | tojson(ensure_ascii=true) }} {{ text | tojson(true) }}",
    "a\r\n{% if flag %}\r\nb\r\n{% endif %}\r\nc",
    "a {%-generation%}b{%  endgeneration  -%} c{% generation %}d{% endgeneration %}",
]


def render(template):
    rendered, _ = render_jinja_template([[{"role": "user"}]], chat_template=template, **VARIABLES)
    return rendered[0]


if __name__ == "__main__":
    cases = ",\n".join(json.dumps([template, render(template)]) for template in TEMPLATES)
    Path(__file__).with_suffix(".json").write_text(
        f'{{"variables": {json.dumps(VARIABLES)}, "cases": [\n{cases}\n]}}\n', encoding="utf-8"
    )
