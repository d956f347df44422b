"""The Qwen-Omni thinkers: they read text and media, write text, and give the talker its inputs."""

from abc import abstractmethod
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import pydantic

from omni_serve.config.schema import Count, Sampling, Section
from omni_serve.engines.base import Abilities, Job, Output, Setup
from omni_serve.engines.reading import strip_tags_and_respell
from omni_serve.errors import InvalidRequest
from omni_serve.generation.backend import GenerationRequest, PreparedPrompt, Results, SampledToken
from omni_serve.generation.grammar.reply_parser import CALL, END_CALL, END_THINK, THINK
from omni_serve.generation.loop import Loop
from omni_serve.generation.text.engine import PROMPT_KEYS, QUICK_CHARS, Loaded, TextEngine
from omni_serve.generation.text.special_tokens import SEPARATOR
from omni_serve.generation.torch.args import CacheArgs, GraphArgs
from omni_serve.loading.checkpoint import load_tokenizer
from omni_serve.models.qwen.verbatim import VerbatimPart, parts_with_pauses, split
from omni_serve.payload import Field, Payload, per_request
from omni_serve.types.query import Query

if TYPE_CHECKING:
    from omni_serve.models.qwen.checkpoint import OmniCheckpoint
    from omni_serve.models.qwen.media import MultimodalPrompt

_READ_ALOUD = "Read this aloud, word for word:\n"
_TTS_FIELDS = ("tts_bos_embed", "tts_eos_embed", "tts_pad_embed")


class ThinkerArgs(Section):
    video_fps: float = pydantic.Field(
        default=2.0, gt=0, description="How many frames the model sees of each second of a video."
    )
    max_picture_tokens: Count | None = pydantic.Field(
        default=None,
        description="Images and video frames that would take more tokens than this are scaled "
        "down. If it is unset, the checkpoint's own limit applies.",
    )
    verbatim_part_tokens: Count = pydantic.Field(
        default=120,
        description="Text to be read aloud is spoken in parts of at most about this many tokens, "
        "so that each fits the talker's limit.",
    )


class _TorchArgs(CacheArgs, GraphArgs, ThinkerArgs):
    pass


@dataclass
class _VerbatimText:
    """The state of a request to read text aloud.

    The talker only speaks the thinker's replies. So each part of the text is presented as the reply
    to a prompt that asks for it to be read, and makes one chunk.
    """

    parts: deque[VerbatimPart]
    """The parts that have not been sent yet."""
    reply: list[int] = field(default_factory=list)
    """The tokens of `parts[0]`, once that part has begun."""


class OmniThinker(TextEngine):
    """A text engine whose chunks also carry the embeddings and hidden states for the talker."""

    Args: ClassVar[type[ThinkerArgs]] = _TorchArgs
    abilities = Abilities(prompts=PROMPT_KEYS | {"text", "image", "audio", "video"})
    outputs: ClassVar[Mapping[str, Field]] = {
        **TextEngine.outputs,
        "prompt_embeds": per_request("first"),
        "prompt_hidden": per_request("first"),
        "prompt_positions": per_request("first"),
        "media_mask": per_request("first"),
        **{name: per_request("first") for name in _TTS_FIELDS},
        "reply_embeds": per_request(),
        "pause_before": per_request("sometimes"),
        "pause_after": per_request("sometimes"),
    }
    model_type: ClassVar[str]
    states_of_text: ClassVar[bool]
    """Whether the talker needs hidden states at text positions too."""
    embed: Callable[[Sequence[int]], np.ndarray]
    """Looks up tokens in the thinker's embedding table."""

    def __init__(self, setup: Setup) -> None:
        self.args: Any = self.Args.model_validate(setup.stage.engine_args)
        self.prompts: dict[str, MultimodalPrompt] = {}
        super().__init__(setup, *self.load(setup))
        # The checkpoints that have a talker never reason, so their prompt needs no switch.
        self.reasons_by_default = not self.config.enable_audio_output
        added_tokens = self.tokenizer.get_added_vocab()
        self._opening_tags = {added_tokens.get(tag) for tag in (THINK, CALL)}
        self._closing_tags = {added_tokens.get(tag) for tag in (END_THINK, END_CALL)}
        self._verbatim: dict[str, _VerbatimText] = {}

    def load(self, setup: Setup) -> Loaded:
        """Choose the backend, and set `config` and `embed`."""
        from omni_serve.generation.torch.runner import sizing
        from omni_serve.models.qwen.checkpoint import OmniCheckpoint
        from omni_serve.models.qwen.media import MediaEncoders
        from omni_serve.models.qwen.thinker_runner import ThinkerRunner

        checkpoint = OmniCheckpoint(setup, self.model_type)
        self.config = checkpoint.config
        tokenizer = load_tokenizer(checkpoint.folder)
        layer = self.configure(checkpoint)
        model = checkpoint.load("thinker")
        size = sizing(setup, self.args.cache_share)
        runner = ThinkerRunner(model, size, layer, self.states_of_text)
        runner.use_graphs(setup.stage, self.args.graphs)
        self.embed = runner.embed
        self.prompts = runner.prompts
        backend = Loop(runner, setup.stage.max_batch_tokens)
        self._encoders = MediaEncoders(
            model,
            checkpoint.folder,
            fps=self.args.video_fps,
            max_picture_tokens=self.args.max_picture_tokens,
            max_seconds=setup.limits.max_media_seconds,
            fixed_audio_length=self.model_type == "qwen2_5_omni",
            check_length=backend.room_after,
        )
        return tokenizer, backend, [tokenizer.vocab["<|im_end|>"]]

    def encode(self, query: Query) -> PreparedPrompt:
        tokens = super().encode(query).tokens
        self.backend.room_after(len(tokens), query.param)
        prompt = self._encoders.prompt(tokens, query.media)
        return PreparedPrompt(query, prompt.tokens, prompt)

    def place_media(self, id: str, prepared: PreparedPrompt) -> "MultimodalPrompt":
        """Return the prompt with the positions of its media."""
        return prepared.media

    @abstractmethod
    def configure(self, checkpoint: "OmniCheckpoint") -> int:
        """Read the family's settings, and return the layer whose states the talker takes."""

    @abstractmethod
    def prompt_fields(self, id: str, states: np.ndarray) -> Payload:
        """Return the talker's fields for the first chunk. `states` has the prompt's, if kept."""

    @abstractmethod
    def reply_fields(self, id: str, reply: list[int], states: np.ndarray) -> Payload:
        """Return the talker's fields for the newest token of `reply`.

        The last row of `states` belongs to the token before that one.
        """

    def feeds_talker(self, id: str) -> bool:
        """Return whether a talker reads this request. If none does, nothing is computed for it."""
        return not self.jobs[id].wanted <= TextEngine.outputs.keys()

    def audible(self, reply: Sequence[int]) -> list[bool]:
        """Return, for each token, whether it is to be spoken and not reasoning or a tool call."""
        flags = []
        inside_tags = False
        is_audible = True
        for token in reply:
            if token in self._opening_tags or token in self._closing_tags:
                inside_tags = token in self._opening_tags
                is_audible = False
            elif not inside_tags and not is_audible:
                # Models set their tags on lines of their own. That space is not content.
                is_audible = bool(self.tokenizer.decode([token]).strip())
            flags.append(is_audible)
        return flags

    def is_last_audible(self, reply: list[int]) -> bool:
        """Return whether the last token of `reply` is to be spoken."""
        return bool(reply) and self.audible(reply)[-1]

    def begin(self, id: str, prepared: PreparedPrompt) -> None:
        self.prompts[id] = self.place_media(id, prepared)
        super().begin(id, prepared)

    def keeps_states(self, id: str) -> bool:
        return self.feeds_talker(id) and (self.states_of_text or bool(self.prompts[id].items))

    def more_fields(self, id: str, sampled: SampledToken) -> Payload:
        if not self.feeds_talker(id):
            return {}
        states = self._hidden_states(sampled)
        reply = self.output_processors[id].tokens
        fields = self.reply_fields(id, reply, states)
        if len(reply) == 1:
            fields |= self.prompt_fields(id, states)
        return fields

    def _hidden_states(self, sampled: SampledToken) -> np.ndarray:
        """Return the states that came with a token, as `[positions, width]`."""
        if not sampled.states:
            return self.embed([])
        return np.concatenate(sampled.states)[:, 0]

    def prompt_rows(self, id: str, kept: np.ndarray | slice) -> Payload:
        """Return the fields that have a row for each of the prompt's `kept` positions."""
        prompt = self.prompts[id]
        return {
            "prompt_embeds": self.embed(prompt.tokens)[kept],
            "prompt_positions": prompt.positions[:, kept],
            "media_mask": prompt.media_mask()[kept],
        }

    def tts_fields(self, bos: int, eos: int, pad: int) -> Payload:
        """Return the embeddings of the tokens that start, end and pad the talker's text."""
        return dict(zip(_TTS_FIELDS, self.embed([bos, eos, pad]), strict=True))

    def add(self, id: str, payload: Payload) -> None:
        job = self.jobs[id]
        if "text" not in payload:
            if job.request.spoken and (job.request.pronunciations or job.request.allows_plain_ipa):
                job.warn("this model speaks its reply as it writes it: no pronunciations or tags")
            super().add(id, payload)
        elif len(payload["text"]) <= QUICK_CHARS:
            self._start_verbatim(id, self._split_verbatim(payload["text"], job))
        else:
            work = partial(self._split_verbatim, payload["text"], job)
            self.background_tasks.start(id, work, partial(self._start_verbatim, id))

    def _split_verbatim(self, text: str, job: Job) -> list[VerbatimPart]:
        """Return the parts of a text to read aloud, less those that an earlier attempt sent."""
        stretches = strip_tags_and_respell(text, job.request, job.warn)
        parts = parts_with_pauses(stretches, self._split_by_tokens)
        if not parts:
            raise InvalidRequest("input has nothing to say but tags", "input")
        return parts[len(job.sent) :]

    def _split_by_tokens(self, text: str) -> list[str]:
        text = self.chat.escape(text)
        encoding = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
        token_starts = [start for start, _ in encoding["offset_mapping"]]
        parts = split(text, token_starts, self.args.verbatim_part_tokens)
        return [part.replace(SEPARATOR, "") for part in parts]

    def _start_verbatim(self, id: str, parts: list[VerbatimPart]) -> None:
        self._verbatim[id] = _VerbatimText(deque(parts))

    def ready(self, id: str) -> bool:
        return (id in self._verbatim and not self.waits_for_room(id)) or super().ready(id)

    def finish_reason(self, id: str) -> str | None:
        if id not in self._verbatim:
            return super().finish_reason(id)
        if self._verbatim[id].parts:
            return None
        return "stop"

    def step_backend(self, ids: list[str]) -> Results:
        results: Results = {}
        for id in ids:
            verbatim = self._verbatim.get(id)
            if verbatim is None or not verbatim.parts or id in self.backend:
                continue
            self._begin_part(id, verbatim)
            if not self.keeps_states(id):
                # The model runs over a part only for its hidden states, and this one needs none.
                results[id] = SampledToken(0)
        return results | super().step_backend(ids)

    def emit_result(self, id: str, result: SampledToken | PreparedPrompt, output: Output) -> None:
        if id in self._verbatim and isinstance(result, SampledToken):
            output.emit(id, **self._end_part(id, self._verbatim[id], result))
            output.marks[id] = 1
        else:
            super().emit_result(id, result, output)

    def _begin_part(self, id: str, verbatim: _VerbatimText) -> None:
        """Present the next part as the reply to a request to read it aloud."""
        from omni_serve.models.qwen.media import MultimodalPrompt

        verbatim.reply = self.chat.encode(self.chat.escape(verbatim.parts[0].text.strip()))
        query = Query.of({"messages": [{"role": "user", "content": _READ_ALOUD}]})
        before, _, after = self.chat.render(query).rpartition(_READ_ALOUD)
        prompt = self.chat.encode(before + _READ_ALOUD) + verbatim.reply + self.chat.encode(after)
        self.prompts[id] = MultimodalPrompt.of_text(prompt)
        if self.keeps_states(id):
            tokens = prompt + verbatim.reply
            self.backend.room_after(len(tokens), "input")
            greedy = Sampling(temperature=0.0)
            self.backend.open(
                id, GenerationRequest(tokens, greedy, seed=0, max_tokens=1, states=True)
            )

    def _end_part(self, id: str, verbatim: _VerbatimText, sampled: SampledToken) -> Payload:
        """Return the chunk of the part that has begun, and move on to the next."""
        part = verbatim.parts.popleft()
        chunk = {"text": part.text, "token_ids": verbatim.reply, "prompt_tokens": 0}
        if self.feeds_talker(id):
            chunk["pause_before"] = part.pause_before or None
            chunk["pause_after"] = part.pause_after or None
            states = self._hidden_states(sampled)
            prompt_length = len(self.prompts[id].tokens)
            chunk |= self.prompt_fields(id, states[:prompt_length])
            chunk["reply_embeds"] = self.embed(verbatim.reply)
            if self.states_of_text:
                chunk["reply_hidden"] = states[prompt_length:]
        self.backend.drop(id)
        return chunk

    def drop(self, id: str) -> None:
        self._verbatim.pop(id, None)
        self.prompts.pop(id, None)
        super().drop(id)


class Qwen3Thinker(OmniThinker):
    """Qwen3-Omni's thinker. Its `prompt_hidden` has states for the media positions only."""

    model_type = "qwen3_omni_moe"
    states_of_text = False
    outputs: ClassVar[Mapping[str, Field]] = {
        **OmniThinker.outputs,
        "user_mask": per_request("first"),
        "header_start": per_request("first"),
    }

    def configure(self, checkpoint: "OmniCheckpoint") -> int:
        return checkpoint.config.talker_config.accept_hidden_layer

    def prompt_fields(self, id: str, states: np.ndarray) -> Payload:
        config = self.config
        prompt = self.prompts[id]
        media_mask = prompt.media_mask()
        user_mask, header_start = self._find_turns(prompt.tokens)
        # A template may begin the reply with reasoning, if only with its empty tags.
        last_turn = self._last_turn(id)
        kept = np.ones(len(prompt.tokens), bool)
        kept[len(kept) - len(last_turn) :] = self.audible(last_turn)
        kept |= media_mask
        if prompt.items:
            states = states[media_mask]
        return {
            **self.prompt_rows(id, kept),
            "prompt_hidden": states,
            "user_mask": user_mask[kept],
            "header_start": header_start,
            **self.tts_fields(
                config.tts_bos_token_id, config.tts_eos_token_id, config.tts_pad_token_id
            ),
        }

    def reply_fields(self, id: str, reply: list[int], states: np.ndarray) -> Payload:
        processor = self.output_processors[id]
        # As in transformers, the talker never gets the last token, which is normally im_end.
        is_withheld = processor.finish_reason or processor.markup[-1]
        if is_withheld or not self.is_last_audible(self._last_turn(id) + reply):
            return {"reply_embeds": self.embed([])}
        return {"reply_embeds": self.embed(reply[-1:])}

    def _find_turns(self, tokens: list[int]) -> tuple[np.ndarray, int]:
        """Return which positions are in user turns, and where the last turn starts.

        The start is -1 unless the last turn is the assistant's.
        """
        user_mask = np.zeros(len(tokens), bool)
        header_start = -1
        for index, token in enumerate(tokens[:-1]):
            if token != self.config.im_start_token_id:
                continue
            role = tokens[index + 1]
            user_mask[index:] = role == self.config.user_token_id
            header_start = -1
            if role == self.config.assistant_token_id:
                header_start = index
        return user_mask, header_start

    def _last_turn(self, id: str) -> list[int]:
        """Return the tokens of the prompt's last turn, which the reply continues."""
        tokens = self.prompts[id].tokens
        im_start = self.config.im_start_token_id
        for index in reversed(range(len(tokens))):
            if tokens[index] == im_start:
                return tokens[index:]
        return tokens


class Qwen25Thinker(OmniThinker):
    """Qwen2.5-Omni's thinker, whose talker also reads the hidden state of each token of the reply.

    A token has a hidden state only once it has been fed back, so its row comes one chunk late.
    """

    model_type = "qwen2_5_omni"
    states_of_text = True
    outputs: ClassVar[Mapping[str, Field]] = {**OmniThinker.outputs, "reply_hidden": per_request()}

    def configure(self, checkpoint: "OmniCheckpoint") -> int:
        self._speakers = checkpoint.speakers()
        return -1

    def prompt_fields(self, id: str, states: np.ndarray) -> Payload:
        from omni_serve.models.qwen.checkpoint import find_speaker

        talker = self.config.talker_config
        voice = find_speaker(self._speakers, self.jobs[id].request.voice)
        tts_fields = self.tts_fields(
            int(voice["bos_token"]), talker.tts_text_end_token_id, talker.tts_text_pad_token_id
        )
        return {**self.prompt_rows(id, slice(None)), "prompt_hidden": states, **tts_fields}

    def reply_fields(self, id: str, reply: list[int], states: np.ndarray) -> Payload:
        if self.is_last_audible(reply[:-1]) and not self.output_processors[id].markup[-2]:
            return {"reply_embeds": self.embed([reply[-2]]), "reply_hidden": states[-1:]}
        return {"reply_embeds": self.embed([]), "reply_hidden": states[:0]}
