import time

from omni_serve.errors import InvalidRequest
from omni_serve.generation.grammar.reply_parser import ReplyDelta
from tests.server.engines import Parrot


class Moody(Parrot):
    """Its context holds five words of "filler". It answers "hush" with nothing, "ponder" never,
    and a message that begins with "slowly" after a second."""

    def add(self, id, payload):
        said = str(payload["messages"][-1]["content"])
        if str(payload["messages"]).count("filler") > 5:
            raise InvalidRequest("the prompt is longer than the context", "messages")
        if said.startswith("slowly"):
            time.sleep(1)
        if said == "ponder":
            self.words[id] += [ReplyDelta("")] * 10**6
        elif said != "hush":
            super().add(id, payload)

    def step(self, ids):
        if any(len(self.words[id]) > 10**5 for id in ids):
            time.sleep(0.01)
        return super().step(ids)
