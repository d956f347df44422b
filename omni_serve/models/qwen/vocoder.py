"""The Qwen-Omni vocoders: codes in, samples out."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from pydantic import field_validator

from omni_serve.config.schema import Count
from omni_serve.engines.base import Job, Output, Setup
from omni_serve.generation.codec.vocoder import CodecVocoder, Vocoder
from omni_serve.generation.torch.args import GraphArgs, GraphsSetting
from omni_serve.payload import Payload

_FADE = 240
"""Samples over which one window of Qwen2.5-Omni's vocoder gives way to the next."""


class Qwen3Vocoder(CodecVocoder):
    def load(self) -> Any:
        from omni_serve.models.qwen.parts import Checkpoint

        return Checkpoint(self.setup, "qwen3_omni_moe").load("code2wav")

    def latents(self, codes: Any, positions: Any) -> Any:
        embeds = self.model.code_embedding(codes + self.model.code_offset).mean(1)
        return self.model.pre_transformer(
            inputs_embeds=embeds, position_ids=positions, use_cache=False
        ).last_hidden_state.mT


class Qwen25VocoderArgs(GraphArgs):
    chunk_codes: Count = 48
    """Codes in one chunk, 50 a second. A reply that fits in one is decoded exactly."""

    @field_validator("graphs")
    @classmethod
    def _has_no_graphs(cls, graphs: GraphsSetting) -> GraphsSetting:
        if graphs is True:
            raise ValueError(
                "Qwen2.5-Omni's vocoder cannot run as a graph: it is not causal, so padding a "
                "window to a fixed shape would be heard. Use auto or false, which run it eagerly"
            )
        return graphs


@dataclass
class _Codes:
    seed: int
    speaker: dict[str, Any]
    done: int
    skip: bool
    """Whether the next chunk is decoded only for the sake of its overlap."""
    codes: list[int] = field(default_factory=list)
    overlap: np.ndarray = field(default_factory=lambda: np.zeros(0, np.float32))
    ended: bool = False


class Qwen25Vocoder(Vocoder):
    """The model is not causal, so each chunk is decoded in a window with some codes either side."""

    Args = Qwen25VocoderArgs
    dtypes = ("auto", "float32")
    default_budget = 1024

    def __init__(self, setup: Setup) -> None:
        from omni_serve.models.qwen.parts import Checkpoint
        from omni_serve.models.qwen.token2wav import Token2Wav

        super().__init__(replace(setup, stage=setup.stage.model_copy(update={"dtype": "float32"})))
        self._chunk = Qwen25VocoderArgs.model_validate(setup.stage.engine_args).chunk_codes
        checkpoint = Checkpoint(self.setup, "qwen2_5_omni")
        self._speakers = checkpoint.speakers()
        self.model = Token2Wav(checkpoint.load("token2wav"))
        self._requests: dict[str, _Codes] = {}

    def open(self, job: Job) -> None:
        from omni_serve.models.qwen.parts import speaker

        request, done = job.request, max(0, len(job.sent) - 1) * self._chunk
        voice = speaker(self._speakers, request.voice)
        self._requests[request.id] = _Codes(request.seed, voice, done, skip=bool(job.sent))

    def add(self, id: str, payload: Payload) -> None:
        self._requests[id].codes += payload["codes"].tolist()

    def end(self, id: str) -> None:
        self._requests[id].ended = True

    def ready(self, id: str) -> bool:
        request = self._requests[id]
        return request.ended or len(request.codes) >= request.done + self._chunk + self.model.ahead

    def _window(self, id: str) -> range:
        request, model = self._requests[id], self.model
        start = max(0, request.done - model.behind) // model.block * model.block
        end = min(len(request.codes), request.done + self._chunk + model.ahead)
        return range(start, end) if end > request.done else range(0)

    def select(self, ids: list[str], threads: int) -> list[str]:
        # Padding would be heard, so only windows of one shape share a batch.
        shapes = {
            id: (len(self._window(id)), self._requests[id].speaker["ref_mel"].shape) for id in ids
        }
        alike = {id: shape[0] for id, shape in shapes.items() if shape == shapes[ids[0]]}
        return self.within_budget(alike, threads)

    def step(self, ids: list[str]) -> Output:
        from omni_serve.models.qwen.token2wav import Window

        requests = {id: self._requests[id] for id in ids}
        windows = {
            id: Window(
                request.codes[span.start : span.stop], span.start, request.seed, request.speaker
            )
            for id, request in requests.items()
            if (span := self._window(id))
        }
        output = Output()
        decoded = self.model.decode(list(windows.values())) if windows else ()
        for (id, window), samples in zip(windows.items(), decoded, strict=True):
            request, rate = requests[id], self.model.samples_per_code
            samples = samples[(request.done - window.start) * rate :]
            fade = np.linspace(1, 0, len(request.overlap), dtype=np.float32)
            samples[: len(fade)] += fade * (request.overlap - samples[: len(fade)])
            request.overlap = samples[self._chunk * rate :][:_FADE].copy()
            request.done += self._chunk
            if not request.skip:
                self.send(output, id, samples[: self._chunk * rate])
            request.skip = False
        output.finished = {id: "stop" for id in ids if requests[id].ended and not self._window(id)}
        return output

    def drop(self, id: str) -> None:
        self._requests.pop(id, None)
