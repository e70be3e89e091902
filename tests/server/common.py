"""What the tests of the server share."""

import json
from contextlib import closing
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

FOX = [{"role": "user", "content": "Repeat exactly: The quick brown fox jumps over the lazy dog."}]
SAID = "The quick brown fox jumps over the lazy dog."
WEATHER = [{"role": "user", "content": "Weather in Paris?"}]
CITY = {"type": "object", "properties": {"city": {"type": "string", "enum": ["Paris", "Rome"]}}, "required": ["city"]}
CITIES = [{"city": "Paris"}, {"city": "Rome"}]
MINILM = json.loads((Path(__file__).parents[1] / "fixtures/all-minilm-l6-v2.json").read_text())

# In the tiny model. With this bias it calls tools until its tokens run out.
THOUGHT_END, CALL_START = "508", "509"


def metric(server, name):
    """The sum over all labels of a metric, which the server must have."""
    with closing(server.send("/metrics")) as link:
        families = text_string_to_metric_families(link.getresponse().read().decode())
    values = [sample.value for family in families for sample in family.samples if sample.name == name]
    assert values, f"there is no metric {name}"
    return sum(values)


def assert_embeddings(vectors):
    for found, expected in zip(vectors, MINILM["vectors"], strict=True):
        assert 0.999 <= sum(a * b for a, b in zip(found, expected, strict=True)) <= 1.0001
