"""The Qwen-Omni thinkers: they read text and media, write text, and give the talker its inputs."""

from abc import abstractmethod
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from omni_serve.config.schema import Count, Sampling, Seconds, Section
from omni_serve.engines.base import Abilities, Job, Output, Setup
from omni_serve.engines.reading import undirected
from omni_serve.errors import InvalidRequest
from omni_serve.generation.backend import GenerationRequest, Prepared, Results, Sampled
from omni_serve.generation.grammar.reply_parser import CALL, END_CALL, END_THINK, THINK
from omni_serve.generation.text.engine import PROMPTS, QUICK_CHARS, Loaded, TextEngine
from omni_serve.generation.text.special_tokens import SEPARATOR
from omni_serve.generation.torch.args import CacheArgs
from omni_serve.loading.checkpoint import load_tokenizer
from omni_serve.models.qwen.verbatim import split
from omni_serve.payload import Field, Payload, per_request
from omni_serve.types.query import Query

if TYPE_CHECKING:
    from omni_serve.models.qwen.media import Prompt
    from omni_serve.models.qwen.parts import Checkpoint

_READ_ALOUD = "Read this aloud, word for word:\n"
_TTS = ("tts_bos_embed", "tts_eos_embed", "tts_pad_embed")


class ThinkerArgs(Section):
    video_fps: Seconds = 2.0
    max_picture_tokens: Count | None = None
    """Larger images and video frames are scaled down. None: the checkpoint's own limit."""
    verbatim_part_tokens: Count = 120


class _TorchArgs(CacheArgs, ThinkerArgs):
    pass


@dataclass
class _Reading:
    """A verbatim request. Each chunk is one part, with a prompt of its own."""

    parts: deque[str]
    reply: list[int] = field(default_factory=list)
    """The tokens of the first part, once that has begun."""


class Thinker(TextEngine):
    Args: ClassVar[type[ThinkerArgs]] = _TorchArgs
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
    embed: Callable[[Sequence[int]], np.ndarray]

    def __init__(self, setup: Setup) -> None:
        self.args: Any = self.Args.model_validate(setup.stage.engine_args)
        self.prompts: dict[str, Prompt] = {}
        super().__init__(setup, *self.load(setup))
        # The checkpoints that have a talker never reason, so their prompt needs no switch.
        self.reasons_by_default = not self.config.enable_audio_output
        added = self.tokenizer.get_added_vocab()
        tags = {THINK: True, CALL: True, END_THINK: False, END_CALL: False}
        self._tags = {added[tag]: opens for tag, opens in tags.items() if tag in added}
        self._readings: dict[str, _Reading] = {}

    def load(self, setup: Setup) -> Loaded:
        """Choose the source, and set `config` and `embed`."""
        from omni_serve.generation.torch.backend import TorchLoop
        from omni_serve.generation.torch.runner import sizing
        from omni_serve.models.qwen.media import Encoders
        from omni_serve.models.qwen.parts import Checkpoint
        from omni_serve.models.qwen.thinker_runner import ThinkerRunner

        checkpoint = Checkpoint(setup, self.model_type)
        self.config = checkpoint.config
        tokenizer = load_tokenizer(checkpoint.folder)
        layer = self.configure(checkpoint)
        model = checkpoint.load("thinker")
        size = sizing(setup.stage, self.args.cache_share)
        runner = ThinkerRunner(model, size, layer, self.states_of_text)
        self.embed, self.prompts = runner.embed, runner.prompts
        source = TorchLoop(runner, setup.stage.max_batch_tokens)
        self._encoders = Encoders(
            model,
            checkpoint.folder,
            fps=self.args.video_fps,
            max_picture_tokens=self.args.max_picture_tokens,
            max_seconds=setup.limits.max_media_seconds,
            fixed_audio_length=self.model_type == "qwen2_5_omni",
            check_length=source.room_after,
        )
        return tokenizer, source, [tokenizer.vocab["<|im_end|>"]]

    def encode(self, query: Query) -> Prepared:
        tokens = super().encode(query).tokens
        self.source.room_after(len(tokens), query.param)
        prompt = self._encoders.prompt(tokens, query.media)
        return Prepared(query, prompt.tokens, prompt)

    def place_media(self, id: str, prepared: Prepared) -> "Prompt":
        return prepared.media

    @abstractmethod
    def configure(self, checkpoint: "Checkpoint") -> int:
        """Read the family's settings, and return the layer whose states the talker takes."""

    @abstractmethod
    def prompt_fields(self, id: str, states: np.ndarray) -> Payload:
        """The talker's fields of a first chunk. `states` has the prompt's, if kept."""

    @abstractmethod
    def reply_fields(self, id: str, reply: list[int], states: np.ndarray) -> Payload:
        """For the newest of the tokens in `reply`. `states` ends with those of the one before."""

    def speaks(self, id: str) -> bool:
        """Whether a talker listens. If none does, nothing is computed for it."""
        return not self.jobs[id].wanted <= TextEngine.outputs.keys()

    def audible(self, reply: Sequence[int]) -> list[bool]:
        """Whether each token is for the ear, and not reasoning or a tool call."""
        flags, inside, heard = [], False, True
        for token in reply:
            if token in self._tags:
                inside, heard = self._tags[token], False
            elif not (inside or heard):
                # Models set their tags on lines of their own. That space is not content.
                heard = bool(self.tokenizer.decode([token]).strip())
            flags.append(heard)
        return flags

    def spoken(self, reply: list[int]) -> bool:
        """Whether the last token of `reply` is audible."""
        return any(self.audible(reply)[-1:])

    def begin(self, id: str, prepared: Prepared) -> None:
        self.prompts[id] = self.place_media(id, prepared)
        super().begin(id, prepared)

    def keeps_states(self, id: str) -> bool:
        return self.speaks(id) and (self.states_of_text or bool(self.prompts[id].items))

    def more_fields(self, id: str, sampled: Sampled) -> Payload:
        if not self.speaks(id):
            return {}
        states = self._states(sampled)
        reply = self.replies[id].tokens
        fields = self.reply_fields(id, reply, states)
        if len(reply) == 1:
            fields |= self.prompt_fields(id, states)
        return fields

    def _states(self, sampled: Sampled) -> np.ndarray:
        return np.concatenate(sampled.states)[:, 0] if sampled.states else self.embed([])

    def prompt_rows(self, id: str, kept: np.ndarray | slice) -> Payload:
        prompt = self.prompts[id]
        return {
            "prompt_embeds": self.embed(prompt.tokens)[kept],
            "prompt_positions": prompt.positions[:, kept],
            "media_mask": prompt.media_mask()[kept],
        }

    def tts_fields(self, bos: int, eos: int, pad: int) -> Payload:
        return dict(zip(_TTS, self.embed([bos, eos, pad]), strict=True))

    def add(self, id: str, payload: Payload) -> None:
        job = self.jobs[id]
        if "text" not in payload:
            if job.request.spoken and (job.request.pronunciations or job.request.allows_tags):
                job.warn("this model speaks its reply as it writes it: no pronunciations or tags")
            return super().add(id, payload)
        cut = partial(self._cut, payload["text"], job)
        if len(payload["text"]) <= QUICK_CHARS:
            self._start_reading(id, cut())
        else:
            self.errands.start(id, cut, partial(self._start_reading, id))

    def _cut(self, text: str, job: Job) -> _Reading:
        if not (text := undirected(text, job.request, job.warn)).strip():
            raise InvalidRequest("input has nothing to say but tags", "input")
        text, sent = self.chat.literal(text), len(job.sent)
        tokens = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
        starts = [span[0] for span in tokens["offset_mapping"]]
        parts = split(text, starts, self.args.verbatim_part_tokens)
        return _Reading(deque(part.replace(SEPARATOR, "") for part in parts[sent:]))

    def _start_reading(self, id: str, reading: _Reading) -> None:
        self._readings[id] = reading

    def ready(self, id: str) -> bool:
        return (id in self._readings and not self.waits_for_room(id)) or super().ready(id)

    def finish_reason(self, id: str) -> str | None:
        if id in self._readings:
            return None if self._readings[id].parts else "stop"
        return super().finish_reason(id)

    def advance(self, ids: list[str]) -> Results:
        results: Results = {}
        for id in ids:
            if (reading := self._readings.get(id)) and reading.parts and id not in self.source:
                self._begin_part(id, reading)
                if id not in self.source:
                    results[id] = Sampled(0)  # Only a part's states are read, and it needs none.
        return results | super().advance(ids)

    def write(self, id: str, result: Any, output: Output) -> None:
        if id not in self._readings:
            return super().write(id, result, output)
        output.emit(id, **self._end_part(id, self._readings[id], result))
        output.marks[id] = 1

    def _begin_part(self, id: str, reading: _Reading) -> None:
        """Make the part the reply to a request to read it."""
        from omni_serve.models.qwen.media import Prompt

        reading.reply = self.chat.encode(self.chat.literal(reading.parts[0].strip()))
        request = {"messages": [{"role": "user", "content": _READ_ALOUD}]}
        before, _, after = self.chat.render(Query.of(request)).rpartition(_READ_ALOUD)
        prompt = self.chat.encode(before + _READ_ALOUD) + reading.reply + self.chat.encode(after)
        self.prompts[id] = Prompt.of_text(prompt)
        if self.keeps_states(id):
            tokens = prompt + reading.reply
            self.source.room_after(len(tokens), "input")
            self.source.open(
                id, GenerationRequest(tokens, Sampling(temperature=0.0), 0, 1, states=True)
            )

    def _end_part(self, id: str, reading: _Reading, sampled: Sampled) -> Payload:
        reply, length = reading.reply, len(self.prompts[id].tokens)
        chunk = {"text": reading.parts.popleft(), "token_ids": reply, "prompt_tokens": 0}
        if self.speaks(id):
            states = self._states(sampled)
            chunk |= self.prompt_fields(id, states[:length])
            chunk["reply_embeds"] = self.embed(reply)
            if self.states_of_text:
                chunk["reply_hidden"] = states[length:]
        self.source.drop(id)
        return chunk

    def drop(self, id: str) -> None:
        self._readings.pop(id, None)
        self.prompts.pop(id, None)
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
        config, prompt = self.config, self.prompts[id]
        user_mask, header_start = np.zeros(len(prompt.tokens), bool), -1
        for index, token in enumerate(prompt.tokens[:-1]):
            if token == config.im_start_token_id:
                role = prompt.tokens[index + 1]
                user_mask[index:] = role == config.user_token_id
                header_start = index if role == config.assistant_token_id else -1
        tts = config.tts_bos_token_id, config.tts_eos_token_id, config.tts_pad_token_id
        # A template may begin the reply with reasoning, if only with its empty tags.
        begun = self._begun(id)
        kept = np.ones(len(prompt.tokens), bool)
        kept[len(kept) - len(begun) :] = self.audible(begun)
        kept |= prompt.media_mask()
        return {
            **self.prompt_rows(id, kept),
            "prompt_hidden": states[prompt.media_mask()] if prompt.items else states,
            "user_mask": user_mask[kept],
            "header_start": header_start,
            **self.tts_fields(*tts),
        }

    def reply_fields(self, id: str, reply: list[int], states: np.ndarray) -> Payload:
        # As in transformers, the talker never gets the last token, which is normally im_end.
        given = self.spoken(self._begun(id) + reply) and not self.replies[id].finish_reason
        given &= not self.replies[id].markup[-1]
        return {"reply_embeds": self.embed(reply[-1:] if given else [])}

    def _begun(self, id: str) -> list[int]:
        """The prompt's last turn."""
        tokens, opening = self.prompts[id].tokens, self.config.im_start_token_id
        return tokens[next((i for i in reversed(range(len(tokens))) if tokens[i] == opening), 0) :]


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
        return {**self.prompt_rows(id, slice(None)), "prompt_hidden": states, **tts}

    def reply_fields(self, id: str, reply: list[int], states: np.ndarray) -> Payload:
        heard = self.spoken(reply[:-1]) and not self.replies[id].markup[-2]
        given = reply[-2:-1] if heard else []
        return {
            "reply_embeds": self.embed(given),
            "reply_hidden": states[len(states) - len(given) :],
        }
