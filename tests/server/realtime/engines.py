from omni_serve.engines import Abilities
from omni_serve.engines.decoding.text_engine import PROMPTS
from omni_serve.errors import InvalidRequest
from tests.server.engines import Parrot


class CrampedParrot(Parrot):
    """Deaf, and with a context that holds five words of "filler"."""

    abilities = Abilities(prompts=PROMPTS)

    def add(self, id, payload):
        if str(payload["messages"]).count("filler") > 5:
            raise InvalidRequest("the prompt is longer than the context", "messages")
        super().add(id, payload)
