from omni_serve.engines import Context
from omni_serve.models.piper import voice
from omni_serve.payload import Chunk
from omni_serve.types.request import Request
from stage_processors.cascade import thinker2talker


def test_a_voices_region_decides_the_order_of_a_date():
    context = Context(Request(id="a", verbatim=True))
    context.set_locale(voice.locale("rhasspy/piper-voices", "en_GB-cori-medium"))
    (payload,) = thinker2talker(Chunk({"text": "On 3/4."}, last=True), context)
    assert payload["text"] == "On the third of April."
    assert context.language == "en"
