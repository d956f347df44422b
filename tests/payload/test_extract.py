import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from omni_serve.errors import PayloadError
from omni_serve.payload import Chunk, per_request, per_token, shared
from omni_serve.payload.extract import extract

DECLARED = {"states": per_token(), "tts_bos_embed": per_request(), "table": shared()}


def batch(rows):
    ids = [f"r{n}" for n in range(len(rows))]
    owners = torch.tensor([n for n, count in enumerate(rows) for _ in range(count)])
    return ids, {
        "states": owners[:, None].repeat(1, 4).float().requires_grad_(),
        "tts_bos_embed": [torch.full((1, 4), n, dtype=torch.bfloat16) for n in range(len(rows))],
        "table": torch.arange(len(rows)),  # as long as the batch, yet shared
    }


counts = st.lists(st.integers(0, 4), min_size=1, max_size=8)
as_many_tokens_as_requests = st.integers(1, 8).flatmap(
    lambda size: st.lists(st.integers(0, size - 1), min_size=size, max_size=size).map(
        lambda owners: [owners.count(n) for n in range(size)]
    )
)


@given(counts | as_many_tokens_as_requests)
def test_each_request_gets_exactly_its_own_values(rows):
    ids, fields = batch(rows)
    payloads = extract("thinker", DECLARED, ids, fields, rows)
    for n, id in enumerate(ids):
        assert payloads[id]["states"].tolist() == [[n] * 4] * rows[n]
        assert payloads[id]["tts_bos_embed"].tolist() == [[n] * 4]
        assert payloads[id]["tts_bos_embed"].dtype == ml_dtypes.bfloat16
        assert payloads[id]["table"].tolist() == list(range(len(rows)))


@given(counts, st.data())
def test_a_missing_item_fails_its_request_alone(rows, data):
    ids, fields = batch(rows)
    victim = data.draw(st.integers(0, len(ids) - 1))
    fields["tts_bos_embed"][victim] = None
    payloads = extract("thinker", DECLARED, ids, fields, rows)
    assert [id for id in ids if isinstance(payloads[id], PayloadError)] == [ids[victim]]
    assert f"'thinker', request r{victim}: field 'tts_bos_embed'" in str(payloads[ids[victim]])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"tts_bos_embed": torch.zeros(3, 4)}, r"list of 3, .* got a tensor of shape \(3, 4\)"),
        ({"tts_bos_embed": [torch.zeros(4)]}, "expected a list of 3, .* got a list of 1"),
        ({"states": torch.zeros(3, 4)}, r"expected 6 rows, .* shape \(3, 4\)"),
        ({"states": torch.tensor(1.0)}, r"expected 6 rows, .* shape \(\)"),
        ({"surprise": 1}, "'surprise' is not declared"),
    ],
)
def test_an_output_that_cannot_be_divided_says_what_was_expected(change, message):
    ids, fields = batch([1, 2, 3])
    with pytest.raises(PayloadError, match=f"stage 'thinker', request r0, r1, r2: .*{message}"):
        extract("thinker", DECLARED, ids, fields | change, [1, 2, 3])


def test_a_field_is_due_only_when_declared_so_and_wanted():
    declared = {"once": per_request("first"), "maybe": per_request("sometimes")}
    wanted = {"new": {"once"}, "old": {"once", "maybe"}, "uninterested": {"maybe"}}
    payloads = extract(
        "s", declared, list(wanted), {}, first={"new", "uninterested"}, wanted=wanted
    )
    assert isinstance(payloads["new"], PayloadError)
    assert payloads["old"] == payloads["uninterested"] == {}


def test_a_payload_is_no_view_of_the_engines_buffer():
    buffer = np.ones((2, 2))
    payloads = extract("s", {"x": per_token()}, ["a", "b"], {"x": buffer}, [1, 1])
    buffer[:] = 0
    assert payloads["b"]["x"].tolist() == [[1, 1]]


def test_a_processor_never_reads_none_from_a_chunk():
    with pytest.raises(PayloadError, match="no field 'tts_eos_embed'"):
        Chunk({"text": "a"})["tts_eos_embed"]
