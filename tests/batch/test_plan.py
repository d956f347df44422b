import unicodedata

from hypothesis import given
from hypothesis import strategies as st

from omni_serve import AsyncOmni
from omni_serve.batch.plan import plan
from omni_serve.batch.prompts import BatchPrompt
from omni_serve.batch.settings import RunSettings

HARD = ["../up", "/root", "a/b", "a_b", "A_B", "..", "nul", "00000", "output_0", "-rf", "語" * 300]
OMNI = AsyncOmni()


def file_names(*ids):
    prompts = [BatchPrompt(index, {"prompt": "Hello."}, id) for index, id in enumerate(ids)]
    items = plan(prompts, RunSettings(("audio", "text")), OMNI.pipeline, OMNI.voice_registry)
    return [item.file_name(suffix) for item in items for suffix in ("txt", "wav", "srt")]


def test_a_plain_id_names_the_files():
    assert file_names("Kapitel 1_ü") == ["Kapitel 1_ü.txt", "Kapitel 1_ü.wav", "Kapitel 1_ü.srt"]


@given(st.lists(st.sampled_from(HARD) | st.text(min_size=1), unique=True))
def test_any_ids_get_distinct_names_inside_the_folder(ids):
    names = file_names(None, *ids)
    assert len({unicodedata.normalize("NFD", name).casefold() for name in names}) == len(names)
    for name in names:
        assert not set(name) & set('/\\\0\n:*?"<>|')
        assert name[0] not in ".-" and len(name.encode()) < 220 and not name.startswith("nul.")
