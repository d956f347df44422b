from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from omni_serve.errors import ConfigError
from omni_serve.pipeline.document import Origin, dump, parse


def data(text):
    return parse(text, Origin("a.yaml", Path(), line=1)).data


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("1e-3", 0.001),
        ("010", 10),
        ("1_000", 1000),
        ("1:30", "1:30"),
        ("2025-01-02", "2025-01-02"),
        ("{no: yes, 1: 2}", {"no": True, "1": 2}),
        ("[&a {x: 1, y: 2}, {y: 3, <<: *a}]", [{"x": 1, "y": 2}, {"x": 1, "y": 3}]),
    ],
)
def test_values_mean_what_they_look_like(text, value):
    assert data(text) == value


def bomb():
    rows = [f"a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 9)}]" for n in range(12)]
    return "\n".join(["a0: &a0 x", *rows])


@pytest.mark.parametrize(
    ("text", "says"),
    [
        pytest.param("[" * 5000, "limit of 64 levels", id="deep"),
        ("&a [*a]", "limit of 64 levels"),
        ("&a {<<: *a}", "limit of 64 levels"),
        pytest.param(bomb(), "limit of 100,000 values", id="aliases"),
        pytest.param("#" * 2_000_000, "limit of 1,048,576 characters", id="long"),
        ("a:\n\xa0\xa0b: 1", "no-break spaces"),
        ("a:\xa0b\nc: d", "no-break spaces"),
        ("!!python/name:os.getcwd", "not allowed"),
    ],
)
def test_a_refusal_names_the_limit_or_the_cause(text, says):
    with pytest.raises(ConfigError, match=says):
        data(text)


LOOKALIKES = st.sampled_from(["1e-3", "010", "no", "null", "", "1.", "<<", "="])
SCALARS = st.none() | st.booleans() | st.integers() | st.floats(-1e30, 1e30) | LOOKALIKES


@given(st.recursive(SCALARS, lambda v: st.lists(v) | st.dictionaries(LOOKALIKES, v), max_leaves=8))
def test_what_is_dumped_reads_back(value):
    assert data(dump(value)) == value


@given(st.text("a1:-[]{},&*<!? \n'\"#|\x01", max_size=20))
def test_any_text_parses_or_is_refused_cleanly(text):
    try:
        data(text)
    except ConfigError as error:
        assert str(error).startswith("a.yaml")
