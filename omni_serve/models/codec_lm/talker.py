"""`codec-lm.talker`: any causal language model that writes a codec's tokens, described in YAML."""

from collections.abc import Mapping
from typing import ClassVar

import numpy as np

from omni_serve.config.schema import Stage
from omni_serve.engines.base import Abilities, Job, Setup
from omni_serve.engines.reading import model_tags_of
from omni_serve.errors import ConfigError, InvalidRequest
from omni_serve.generation.token_engine import TokenEngine
from omni_serve.loading import hub
from omni_serve.loading.checkpoint import read_json
from omni_serve.models.codec_lm.args import CodecLMArgs
from omni_serve.models.codec_lm.codecs import read_codec
from omni_serve.models.codec_lm.prompt import PromptBuilder
from omni_serve.payload import Field, Payload, per_request
from omni_serve.types.request import Request


class CodecLMTalker(TokenEngine):
    """Speaks each input from a prompt of its own.

    The token that completes the slots gives `codes`, `[frames, frame_size]`, with each frame's
    codes in codebook order. An input's last token also gives `ends`.
    """

    inputs = ("text",)
    outputs: ClassVar[Mapping[str, Field]] = {
        "codes": per_request("sometimes"),
        "ends": per_request("sometimes"),
    }
    Args = CodecLMArgs
    args: CodecLMArgs

    def __init__(self, setup: Setup) -> None:
        stage = setup.stage
        args = CodecLMArgs.model_validate(stage.engine_args)
        args.check_against_model(_vocab_size(setup), setup.name)
        self.slot_layout = args.layout
        self.end_tokens = args.end_ids
        self.abilities = Abilities(open_voices=args.takes_voice)
        self._slot_order = _slots_by_frame(args)
        super().__init__(setup)
        self._prompts = PromptBuilder(self.tokenizer, args, model_tags_of([stage]))

        # Reading a codec imports torch, which vLLM must be the first to do.
        self._token_seconds = 0.0
        for follower in setup.followers:
            if follower.engine == "codec.vocoder":
                codec = read_codec(follower.model, "its vocoder")
                args.check_against_codec(codec, setup.name)
                self._token_seconds = args.frames_per_cycle * codec.frame_seconds / len(args.slots)

    @classmethod
    def language_of_voice(cls, stage: Stage, voice: str) -> str:
        return CodecLMArgs.model_validate(stage.engine_args).language

    def language(self, request: Request) -> str:
        return self.args.language

    def open(self, job: Job) -> None:
        voice = job.request.voice or self.setup.voice
        if self.args.takes_voice and not voice:
            raise InvalidRequest("the model needs a voice, and no default `voice` is set", "voice")
        if voice and not self.args.takes_voice:
            job.warn(f"the voice {voice!r} has no effect: the talker's prompt has no {{voice}}")
        super().open(job)

    def prompt(self, payload: Payload, request: Request) -> list[int]:
        if not payload["text"].strip():
            return []
        return self._prompts.build(payload["text"], request.voice or self.setup.voice or "")

    def chunk(self, payload: Payload, tokens: list[int], last: bool) -> Payload:
        args = self.args
        num_slots = len(args.slots)
        fields: Payload = {}
        if last:  # If the limit has cut a frame short, that frame is left out.
            fields = {"codes": np.zeros((0, self._slot_order.shape[1]), np.int64), "ends": True}
        if tokens[-1] in self.end_tokens:
            return fields
        if len(tokens) % num_slots == 0:
            codes = (np.array(tokens[-num_slots:]) - args.first_code_id) % args.codebook_size
            fields["codes"] = codes[self._slot_order]
        return {**fields, "seconds": self._token_seconds}


def _slots_by_frame(args: CodecLMArgs) -> np.ndarray:
    """The slot of each code, as `[frames, frame_size]`."""
    slots = np.array(args.slots)
    columns = []
    for codebook in range(slots.max() + 1):
        columns.append(np.flatnonzero(slots == codebook).reshape(args.frames_per_cycle, -1))
    return np.hstack(columns)


def _vocab_size(setup: Setup) -> int:
    """Read it before the weights, so that a wrong layout is refused without a long download."""
    if setup.stage.model is None:
        raise ConfigError(f"{setup.name} needs a checkpoint: set `model`")
    folder = str(hub.fetch(setup.stage.model, "config.json").parent)
    config = read_json(folder, "config.json")
    vocab_size = config.get("text_config", config).get("vocab_size")
    if vocab_size is None:
        raise ConfigError(f"{setup.name}.model: it is no language model, as it has no vocab_size")
    return vocab_size
