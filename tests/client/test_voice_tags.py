"""Which voices the tags in a request's text may name."""

import pytest

from omni_serve import AsyncOmni
from omni_serve.engines import Abilities
from omni_serve.errors import InvalidRequest
from omni_serve.types.request import Request
from omni_serve.voices.request import VoiceRequest

KOKORO = Abilities(voices=("af_heart", "af_sky"), blends=True, changes_voice=True)


def allowed_voices(allow, verbatim=True, text=None):
    omni = AsyncOmni("full", overrides={"voices.sky": "af_sky"})
    omni.voice_registry.loaded = {"kokoro_talker": KOKORO}
    voice = omni.voice_registry.resolve(VoiceRequest(name="sky"))
    request = Request(id="a", verbatim=verbatim, spoken=True)
    return omni._allow_voice_tags(request, voice, allow, text).allowed_voices


def test_tags_name_the_voices_of_their_own_branch_through_the_map():
    listed = allowed_voices("listed")
    assert listed.find("SKY") == "af_sky"
    assert listed.find("sky(2) + af_heart") == "af_sky(2)+af_heart"
    with pytest.raises(InvalidRequest, match="another model's"):
        allowed_voices(True).find("en_US-ljspeech-medium")
    assert allowed_voices(False) is None


@pytest.mark.parametrize("allow", [None, True])
def test_a_local_callers_own_text_may_name_a_voice_that_is_not_on_offer(allow):
    assert allowed_voices(allow).find("mine") == "mine"


@pytest.mark.parametrize(("allow", "verbatim"), [("listed", True), (True, False), (None, False)])
def test_other_text_may_name_only_the_voices_on_offer(allow, verbatim):
    allowed = allowed_voices(allow, verbatim)
    for name in ("mine", "sky+../mine", "+".join(["sky"] * 9)):
        with pytest.raises(InvalidRequest, match="unknown voice"):
            allowed.find(name)


@pytest.mark.parametrize("block", ["```\n{}\n```", "~~~xml\n{}\n~~~", "<think>{}</think>"])
def test_an_unknown_voice_is_refused_only_outside_what_is_skipped(block):
    text = block.format('[voice:mine] <voice name="mine">')
    assert allowed_voices("listed", text=f"{text}\n[voice:sky] Hi.").find("sky") == "af_sky"
    with pytest.raises(InvalidRequest, match="unknown voice 'yours'"):
        allowed_voices("listed", text=f"{text}\n[voice:yours] Hi.")


@pytest.mark.parametrize("opening", ["Title\n~~~~~\n", "```\n", "<think>"])
def test_an_unknown_voice_is_refused_after_a_block_that_never_closes(opening):
    with pytest.raises(InvalidRequest, match="unknown voice 'yours'"):
        allowed_voices("listed", text=f"{opening}[voice:yours] Hi.")
