#!/usr/bin/env python3
"""Write the expected values that come from other programs: tests/fixtures/jinja.json and blocks.json.

Needs transformers, jinja2, numpy, and the gguf package of a llama.cpp that has Q2_0.
"""

import argparse
import json
from pathlib import Path

import gguf
import numpy as np
from transformers.utils.chat_template_utils import _compile_jinja_template

FIXTURES = Path(__file__).parent.parent / "tests" / "fixtures"
VALUE = {"b": [1, 2.0, None, True, 1e-7], "a": "é<'\"\n🙂", "e": {}}
TEMPLATES = [
    "{{ x | tojson }}",
    "{{ x | tojson(indent=2) }}",
    "{{ x | tojson(ensure_ascii=True, sort_keys=True, separators=(',', ':')) }}",
    "{{ x.b[:4] }} {{ none }} {{ true }} {{ {'k': 'v'} }} {{ x.b[:2] | string }}",
    "{{ ' a b '.strip().split(' ')[-1].upper() }} {{ 'ab'.startswith(('x', 'a')) }} {{ '\\n\\na'.lstrip('\\n') }}",
    "{{ 'a,b,c'.split(',', 1) }} {{ 'abc'[::-1] }} {{ 'a-b'.replace('-', '+').title() }} {{ '-'.join(['a', 'b']) }}",
    "{{ 'a,b,c'.rsplit(',', 1) }} {{ 'a=b=c'.partition('=')[2] }} {{ 'a=b=c'.rpartition('=')[0] }}",
    "{{ 'abc'.removeprefix('a') }} {{ 'abc'.removesuffix('c') }} {{ 'abc'.index('c') }} {{ '{}!'.format(1) }}",
    "{% for key, value in x.items() %}{{ key }}{% if loop.index == 2 %}{% break %}{% endif %}{% endfor %}",
    "{{ x.get('z', 5) }} {{ x.keys() | list }} {{ x.z is defined }} {{ x.b | length }} {{ x.a is iterable }}",
    "{% set n = namespace(sum=0) %}{% for i in range(4) %}{% set n.sum = n.sum + i %}{% endfor %}{{ n.sum }}",
    "a {%- generation -%} b {% endgeneration %}\nc",
    "  {% if true %}\r\n  a\r\n  {% endif %}\r\nb\r\n",
    "{{ strftime_now('%Y') | int > 2000 }} {{ strftime_now('%d %b %Y') | length }}",
    "{{ none is iterable }} {{ x.z | length }} {{ 'a' is sequence }} {{ x is sequence }} {{ true is number }}",
    "{{ x.b }} {{ x.b[4] }} {{ 1e20 | string }} {{ {'k': [2.5e-9, 'v']} }}",
    "{{ '%s, %03d%%' % ('a', 7) }} '%' {{ '<%s>' % x.b | length ~ \"%s\" % x['b'][0] }} {{ 7 % 4 }}{% if 'a'%}{# ' #}!{% endif %}",
    "{{ ' a b  c '.split(maxsplit=1) }} {{ ' a b  c '.rsplit(None, 1) }} {{ ' a b '.rsplit() }} {{ ',a'.split(sep=',') }} {{ ''.split() }}",
    "{{ 'éa b a'.find('a', 2) }} {{ 'éa b a'.rindex('a', 0, -1) }} {{ 'ab'.rfind('z') }} {{ 'éab'.startswith('a', 1) }}",
    "{{ '-7'.zfill(4) }} {{ 'a'.ljust(3, '.') }} {{ 'a'.rjust(2) }} {{ 'ab'.center(5, '-') }} {{ 'aB'.swapcase() }} {{ 'Aß'.casefold() }}",
    "{{ x.b.index(none) }} {{ x.e.copy() }} {{ 'a b-c' | wordcount }} {{ 'a' | center(4) }} {{ x.a | e }} {{ '<i>a</i>' | striptags }} {{ 'a' | int }}{{ '7' | int }}",
    "{{ 'one two three four five six' | truncate(12, true, '..', 0) }} {{ 'one two three four five six' | truncate(length=12) }}",
    "{% set c = cycler('a', 'b') %}{% set j = joiner('|') %}{% for i in range(3) %}{{ j() }}{{ c.next() }}{% endfor %}{{ 'a\\nb' | indent('> ') }}",
]
# The offsets of the f16 scales in a block of each type.
SCALES = {
    "Q8_0": [0],
    "Q4_0": [0],
    "Q4_1": [0, 2],
    "Q5_0": [0],
    "Q5_1": [0, 2],
    "Q2_K": [80, 82],
    "Q3_K": [108],
    "Q4_K": [0, 2],
    "Q5_K": [0, 2],
    "Q6_K": [208],
    "IQ4_NL": [0],
    "IQ4_XS": [0],
    "MXFP4": [],
    "IQ1_S": [0],
    "IQ1_M": [],
    "IQ2_XXS": [0],
    "IQ2_XS": [0],
    "IQ2_S": [0],
    "IQ3_XXS": [0],
    "IQ3_S": [0],
    "TQ1_0": [52],
    "TQ2_0": [64],
    "Q1_0": [0],
    "Q2_0": [0],
    "NVFP4": [],
}


def blocks() -> dict[str, object]:
    """Return random blocks with their values, and random values with their blocks."""
    random = np.random.default_rng(0)
    decoded = {}
    for name, offsets in SCALES.items():
        kind = gguf.GGMLQuantizationType[name]
        block = random.integers(0, 256, gguf.GGML_QUANT_SIZES[kind][1], dtype=np.uint8)
        for offset in offsets:
            block[offset : offset + 2] = np.array([random.integers(1, 64) / 16], np.float16).view(np.uint8)
        if name == "MXFP4":
            block[0] = 125
        elif name == "NVFP4":
            block[:4] &= 0x3F
        elif name == "IQ1_M":
            # These bits are the top of its f16 scale.
            block[55] = block[55] & 0x0F | 0x30
        decoded[name] = {"bytes": block.tolist(), "values": gguf.dequantize(block, kind).tolist()}
    values = random.integers(-999, 999, 128).astype(np.float32) / 256
    values[32:64] = 0
    encoded = {name: gguf.quantize(values, gguf.GGMLQuantizationType[name]).tolist() for name in ("Q8_0", "Q4_0", "Q5_0", "Q5_1")}
    return {"decoded": decoded, "values": values.tolist(), "encoded": encoded}


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    rendered = [[source, _compile_jinja_template(source).render(x=VALUE)] for source in TEMPLATES]
    (FIXTURES / "jinja.json").write_text(json.dumps(rendered, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")
    (FIXTURES / "blocks.json").write_text(json.dumps(blocks(), separators=(",", ":")) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
