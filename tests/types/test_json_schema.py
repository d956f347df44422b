import math

import pytest

from omni_serve.config.schema import Limits
from omni_serve.errors import InvalidRequest
from omni_serve.types.json_schema import expanded_size
from omni_serve.types.prompt import first_payload
from omni_serve.types.query import Query

TAKES = {"messages", "tools", "json_schema", "image"}


def chain(length, home="$defs", written="$defs", link=lambda ref: ref):
    links = {f"d{n}": link({"$ref": f"#/{written}/d{n + 1}"}) for n in range(length)}
    return {"$ref": f"#/{written}/d0", home: {**links, f"d{length}": {"type": "null"}}}


@pytest.mark.parametrize(
    "schema",
    [
        chain(1000),
        chain(1000, "default", "default"),
        chain(1000, "a/ b", "a~1%20b"),
        {"$defs": dict(reversed(chain(1000)["$defs"].items()))},
        {"$ref": "#/x/0", "x": [{"$ref": f"#/x/{n + 1}"} for n in range(1000)]},
        {"prefixItems": [{} for _ in range(20_000)]},
    ],
)
def test_a_schema_past_a_limit_is_refused_before_any_stage(schema):
    tools = [{"name": "f", "parameters": schema}]
    for param, option in {
        "tools": {"tools": tools},
        "response_format": {"json_schema": schema},
    }.items():
        with pytest.raises(InvalidRequest, match="the limit of") as caught:
            first_payload({"prompt": "Hi", **option}, TAKES, Limits())
        assert caught.value.param == param


def test_many_definitions_side_by_side_are_not_deep():
    names = [f"d{n}" for n in range(1000)]
    refs = {name: {"$ref": f"#/$defs/{name}"} for name in names}
    schema = {"properties": refs, "$defs": {name: {"type": "null"} for name in names}}
    assert expanded_size(Query(json_schema=schema)) < math.inf


@pytest.mark.parametrize(
    "schema",
    [
        {"items": {"$ref": "#"}},
        {"$ref": "#anchor"},
        {"items": {"$id": "other"}},
        chain(40, link=lambda ref: {"prefixItems": [ref, {**ref}]}),
        {"minItems": 10**400},
        {"pattern": "((a{1000}){1000}){1000}"},
    ],
)
def test_a_short_schema_can_weigh_much(schema):
    assert expanded_size(Query(json_schema=schema)) > 1e9


def test_descriptions_weigh_nothing():
    assert expanded_size(Query(json_schema={"type": "string", "description": "la" * 9999})) < 200


def test_files_are_counted():
    message = {"role": "user", "content": [{"type": "image", "data": b"x"}] * 4}
    with pytest.raises(InvalidRequest, match=r"4 files.*max_messages"):
        first_payload({"messages": [message]}, TAKES, Limits(max_messages=3))
