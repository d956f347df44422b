"""The Qwen-Omni thinkers: they read text and media, write text, and give the talker its inputs."""

import json
from abc import abstractmethod
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from omni_serve.backends import hub
from omni_serve.backends.decoding.loop import Sampled, Slot
from omni_serve.backends.decoding.reply import CALL, END_CALL, END_THINK, THINK
from omni_serve.backends.decoding.sampling import Sampler
from omni_serve.backends.decoding.text_engine import PROMPTS, TextEngine, add_chunks
from omni_serve.engines.base import Abilities, Output, Setup
from omni_serve.models.qwen.verbatim import split
from omni_serve.payload import Field, Payload, per_request
from omni_serve.types.prompt import media_parts
from omni_serve.types.schema import Count, Sampling, Seconds, Section

if TYPE_CHECKING:
    from omni_serve.models.qwen.parts import Checkpoint

_READ_ALOUD = "Read this aloud, word for word:\n"
_TTS = ("tts_bos_embed", "tts_eos_embed", "tts_pad_embed")


class ThinkerArgs(Section):
    video_fps: Seconds = 2.0
    max_picture_tokens: Count | None = None
    """Larger images and video frames are scaled down. None: the checkpoint's own limit."""
    verbatim_part_tokens: Count = 120


@dataclass
class _Reading:
    """A verbatim request. Each chunk is one part, with a prompt of its own."""

    parts: deque[str]
    reply: list[int] | None = None
    """The tokens of the first part, once that has begun."""


class Thinker(TextEngine):
    Args = ThinkerArgs
    abilities = Abilities(prompts=PROMPTS | {"text", "image", "audio", "video"})
    outputs: ClassVar[Mapping[str, Field]] = {
        **TextEngine.outputs,
        "prompt_embeds": per_request("first"),
        "prompt_hidden": per_request("first"),
        "prompt_positions": per_request("first"),
        "media_mask": per_request("first"),
        **{name: per_request("first") for name in _TTS},
        "reply_embeds": per_request(),
    }
    model_type: ClassVar[str]
    states_of_text: ClassVar[bool]
    """Whether the talker needs hidden states at text positions too."""

    def __init__(self, setup: Setup) -> None:
        from omni_serve.models.qwen.media import Encoders
        from omni_serve.models.qwen.parts import Checkpoint
        from omni_serve.models.qwen.thinker_runner import ThinkerRunner

        self.args = ThinkerArgs.model_validate(setup.stage.engine_args)
        checkpoint = Checkpoint(setup, self.model_type)
        self.config = checkpoint.config
        tokenizer = _tokenizer(checkpoint.folder)
        layer = self.configure(checkpoint)
        model = checkpoint.load("thinker")
        self.thinker = ThinkerRunner(model, layer)
        super().__init__(setup, tokenizer, self.thinker, [tokenizer.vocab["<|im_end|>"]])
        self._encoders = Encoders(
            model,
            checkpoint.folder,
            fps=self.args.video_fps,
            max_picture_tokens=self.args.max_picture_tokens,
            max_seconds=setup.limits.max_media_seconds,
            fixed_audio_length=self.model_type == "qwen2_5_omni",
            check_length=lambda tokens: self.check_length(tokens, "messages"),
        )
        self.prepare_to_speak()

    def prepare_to_speak(self) -> None:
        added = self.tokenizer.get_added_vocab()
        tags = {THINK: True, CALL: True, END_THINK: False, END_CALL: False}
        self._tags = {added[tag]: opens for tag, opens in tags.items() if tag in added}
        self._readings: dict[str, _Reading] = {}

    @abstractmethod
    def configure(self, checkpoint: "Checkpoint") -> int:
        """Read the family's settings, and return the layer whose states the talker takes."""

    @abstractmethod
    def prompt_fields(self, id: str, states: np.ndarray) -> Payload:
        """The family's own fields of a first chunk. `states` has the prompt's, if kept."""

    @abstractmethod
    def reply_fields(self, id: str, reply: list[int], states: np.ndarray) -> Payload:
        """For the newest of the tokens in `reply`. `states` ends with those of the one before."""

    def speaks(self, id: str) -> bool:
        """Whether a talker listens. If none does, nothing is computed for it."""
        return not self.jobs[id].wanted <= TextEngine.outputs.keys()

    def spoken(self, reply: list[int]) -> bool:
        """Whether the last token of `reply` is for the ear, and not reasoning or a tool call."""
        tag = next((token for token in reversed(reply) if token in self._tags), None)
        return bool(reply) and (tag is None or not (self._tags[tag] or tag == reply[-1]))

    def encode(self, id: str, payload: Payload) -> list[int]:
        tokens = super().encode(id, payload)
        self.thinker.prompts[id] = self._encoders.prompt(tokens, media_parts(payload))
        return self.thinker.prompts[id].tokens

    def keeps_states(self, id: str) -> bool:
        return self.speaks(id) and (self.states_of_text or bool(self.thinker.prompts[id].items))

    def more_fields(self, id: str, sampled: Sampled) -> Payload:
        if not self.speaks(id):
            return {}
        states = self._states(sampled)
        reply = self.replies[id].writer.tokens
        fields = self.reply_fields(id, reply, states)
        if len(reply) == 1:
            fields |= self._first_fields(id, states)
        if not self.states_of_text:
            self.thinker.exporting.discard(id)
        return fields

    def _states(self, sampled: Sampled | None) -> np.ndarray:
        if sampled is None or not sampled.states:
            return self.thinker.embed([])
        return np.concatenate(sampled.states)[:, 0]

    def _first_fields(self, id: str, states: np.ndarray) -> Payload:
        prompt = self.thinker.prompts[id]
        return {
            "prompt_embeds": self.thinker.embed(prompt.tokens),
            "prompt_positions": prompt.positions,
            "media_mask": prompt.media_mask(),
            **self.prompt_fields(id, states),
        }

    def tts_fields(self, bos: int, eos: int, pad: int) -> Payload:
        return dict(zip(_TTS, self.thinker.embed([bos, eos, pad]), strict=True))

    def add(self, id: str, payload: Payload) -> None:
        if "text" not in payload:
            return super().add(id, payload)
        spans = self._plain_tokens(payload["text"])["offset_mapping"]
        parts = split(payload["text"], [span[0] for span in spans], self.args.verbatim_part_tokens)
        self._readings[id] = _Reading(deque(parts[len(self.jobs[id].sent) :]))

    def _plain_tokens(self, text: str) -> Any:
        """Text that looks like a control token stays text."""
        return self.tokenizer(
            text, add_special_tokens=False, split_special_tokens=True, return_offsets_mapping=True
        )

    def ready(self, id: str) -> bool:
        return id in self._readings or super().ready(id)

    def step(self, ids: list[str]) -> Output:
        readings = {id: self._readings[id] for id in ids if id in self._readings}
        output = Output()
        for id, reading in readings.items():
            if reading.parts and reading.reply is None:
                self._begin_part(id, reading)
        results = self.advance(ids, output)
        chunks = {}
        for id, reading in readings.items():
            if reading.parts and (id in results or id not in self.loop):
                chunks[id] = self._end_part(id, reading, results.pop(id, None))
                output.marks[id] = 1
            if not reading.parts:
                output.finished[id] = "stop"
        add_chunks(output, chunks)
        return self.write([id for id in ids if id not in readings], results, output)

    def _begin_part(self, id: str, reading: _Reading) -> None:
        """Make the part the reply to a request to read it."""
        from omni_serve.models.qwen.media import Prompt

        reading.reply = self._plain_tokens(reading.parts[0].strip())["input_ids"]
        request = {"messages": [{"role": "user", "content": _READ_ALOUD}]}
        before, _, after = self.chat.render(request).rpartition(_READ_ALOUD)
        prompt = self.chat.encode(before + _READ_ALOUD) + reading.reply + self.chat.encode(after)
        self.thinker.prompts[id] = Prompt.of_text(prompt)
        if self.keeps_states(id):
            tokens = prompt + reading.reply
            self.check_length(len(tokens), "input")
            unused = Sampler(Sampling(temperature=0.0), ())
            self.loop.open(id, Slot(tokens, unused, keep_states=True), len(tokens))

    def _end_part(self, id: str, reading: _Reading, sampled: Sampled | None) -> Payload:
        reply, reading.reply = reading.reply or [], None
        length = len(self.thinker.prompts[id].tokens)
        chunk = {"text": reading.parts.popleft(), "token_ids": reply, "prompt_tokens": 0}
        if self.speaks(id):
            states = self._states(sampled)
            chunk |= self._first_fields(id, states[:length])
            chunk["reply_embeds"] = self.thinker.embed(reply)
            if self.states_of_text:
                chunk["reply_hidden"] = states[length:]
        self.loop.drop(id)
        return chunk

    def drop(self, id: str) -> None:
        self._readings.pop(id, None)
        super().drop(id)


class Qwen3Thinker(Thinker):
    """`prompt_hidden` has the accepted layer's states at the media positions only."""

    model_type = "qwen3_omni_moe"
    states_of_text = False
    outputs: ClassVar[Mapping[str, Field]] = {
        **Thinker.outputs,
        "user_mask": per_request("first"),
        "header_start": per_request("first"),
    }

    def configure(self, checkpoint: "Checkpoint") -> int:
        return checkpoint.config.talker_config.accept_hidden_layer

    def prompt_fields(self, id: str, states: np.ndarray) -> Payload:
        config, prompt = self.config, self.thinker.prompts[id]
        user_mask, header_start = np.zeros(len(prompt.tokens), bool), -1
        for index, token in enumerate(prompt.tokens[:-1]):
            if token == config.im_start_token_id:
                role = prompt.tokens[index + 1]
                user_mask[index:] = role == config.user_token_id
                header_start = index if role == config.assistant_token_id else -1
        tts = config.tts_bos_token_id, config.tts_eos_token_id, config.tts_pad_token_id
        return {
            "prompt_hidden": states[prompt.media_mask()] if prompt.items else states,
            "user_mask": user_mask,
            "header_start": header_start,
            **self.tts_fields(*tts),
        }

    def reply_fields(self, id: str, reply: list[int], states: np.ndarray) -> Payload:
        # As in transformers, the talker never gets the last token, which is normally im_end.
        given = self.spoken(reply) and not self.replies[id].writer.finish_reason
        return {"reply_embeds": self.thinker.embed(reply[-1:] if given else [])}


class Qwen25Thinker(Thinker):
    """A token's hidden state exists only once it is fed, so the reply's rows come a chunk late."""

    model_type = "qwen2_5_omni"
    states_of_text = True
    outputs: ClassVar[Mapping[str, Field]] = {**Thinker.outputs, "reply_hidden": per_request()}

    def configure(self, checkpoint: "Checkpoint") -> int:
        self._speakers = checkpoint.speakers()
        return -1

    def prompt_fields(self, id: str, states: np.ndarray) -> Payload:
        from omni_serve.models.qwen.parts import speaker

        talker = self.config.talker_config
        bos = int(speaker(self._speakers, self.jobs[id].request.voice)["bos_token"])
        tts = self.tts_fields(bos, talker.tts_text_end_token_id, talker.tts_text_pad_token_id)
        return {"prompt_hidden": states, **tts}

    def reply_fields(self, id: str, reply: list[int], states: np.ndarray) -> Payload:
        given = reply[-2:-1] if self.spoken(reply[:-1]) else []
        return {
            "reply_embeds": self.thinker.embed(given),
            "reply_hidden": states[len(states) - len(given) :],
        }


def _tokenizer(folder: str) -> Any:
    from transformers import AutoTokenizer

    with hub.reading(folder):
        tokenizer = AutoTokenizer.from_pretrained(folder)
        # The released checkpoints keep the template that knows media in the processor's file.
        if (path := Path(folder, "chat_template.json")).is_file():
            tokenizer.chat_template = json.loads(path.read_bytes())["chat_template"]
    return tokenizer
