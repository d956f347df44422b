"""`codec.vocoder`: Mimi as an exact stream, and other codecs in overlapping windows."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
from pydantic import Field

from omni_serve.config.schema import Count
from omni_serve.engines.base import Engine, Job, Setup
from omni_serve.engines.chunking import Chunking, FrameBuffer, next_chunk_size
from omni_serve.errors import ConfigError, PayloadError
from omni_serve.generation.codec.vocoder import CodecVocoder, TorchVocoder
from omni_serve.generation.codec.windowed import CROSSFADE_SAMPLES, FrameWindow, WindowedVocoder
from omni_serve.generation.torch.args import GraphArgs
from omni_serve.models.codec_lm.codecs import CodecSpec, read_codec
from omni_serve.payload import Payload
from omni_serve.types.request import Request

if TYPE_CHECKING:
    from omni_serve.generation.codec.decoder import StreamingDecoder

_FIRST_WINDOWED_CHUNK_SECONDS = 0.5
"""Each window also decodes its context, so a shorter chunk would be mostly waste."""
_MAX_CHUNK_SECONDS = 2.0


class CodecArgs(GraphArgs):
    first_frames: Count | None = Field(
        default=None,
        description="The frames in the first chunks. Fewer give earlier audio, and cost more. If "
        "it is unset, that is one frame for Mimi, and half a second for the other codecs.",
    )
    max_frames: Count | None = Field(
        default=None,
        description="The frames in a chunk once the chunks have grown. If it is unset, that is two "
        "seconds.",
    )

    def chunking(self, spec: CodecSpec, default_first_frames: int) -> Chunking:
        return Chunking(
            first_frames=self.first_frames or default_first_frames,
            max_frames=self.max_frames or spec.frames_in(_MAX_CHUNK_SECONDS),
        )


class AnyCodecVocoder(TorchVocoder):
    """Declares the stage, and stands for the engine that suits the stage's codec.

    A payload's `codes` are `[frames, frame_size]`, as `CodecSpec` describes a frame. With `ends`
    they are an utterance's last, after which the codec starts afresh.
    """

    Args = CodecArgs
    optional_inputs = ("ends",)
    model_from_source = False

    def __new__(cls, setup: Setup) -> Engine:  # type: ignore[misc]
        spec = read_codec(setup.stage.model, setup.name)
        args = CodecArgs.model_validate(setup.stage.engine_args)
        if spec.streams_exactly:
            return MimiVocoder(setup, spec, args)
        return WindowedCodecVocoder(setup, spec, args)


class MimiVocoder(CodecVocoder):
    """Groups frames into chunks that grow, and decodes them as one stream for each utterance."""

    exact = True

    def __init__(self, setup: Setup, spec: CodecSpec, args: CodecArgs) -> None:
        self._spec = spec
        self._chunking = args.chunking(spec, default_first_frames=1)
        self._buffers: dict[str, FrameBuffer] = {}
        self._ended_utterances: set[str] = set()
        """The requests whose next frames start a new stream."""
        stage = setup.stage.model_copy(update={"engine_args": {"graphs": args.graphs}})
        super().__init__(replace(setup, stage=stage))

    def load_decoder(self) -> "StreamingDecoder":
        from omni_serve.generation.torch.placement import Placement
        from omni_serve.models.codec_lm.decoders import load_transformers_codec
        from omni_serve.models.codec_lm.mimi import streaming_mimi

        stage = self.setup.stage
        return streaming_mimi(load_transformers_codec(str(stage.model), Placement.of(stage)))

    def open(self, job: Job) -> None:
        super().open(job)
        self._buffers[job.request.id] = FrameBuffer(self._chunking, job.request.live)

    def add(self, id: str, payload: Payload) -> None:
        if id in self._ended_utterances:
            self._ended_utterances.remove(id)
            super().add(id, {"codes": (), "reference": np.zeros((0, self.decoder.frame_size), int)})
        codes = _checked_codes(payload, self._spec)
        num_left_out = self.decoder.frame_size - codes.shape[1]
        padded = np.pad(
            codes, [(0, 0), (0, num_left_out)], constant_values=self._spec.codebook_size
        )
        self._buffers[id].frames.extend(padded)
        self._queue_chunks(id, flush=bool(payload.get("ends")))
        if payload.get("ends"):
            self._ended_utterances.add(id)

    def before_pause(self, id: str) -> None:
        self._queue_chunks(id, flush=True)

    def end(self, id: str) -> None:
        self._queue_chunks(id, flush=True)
        super().end(id)

    def drop(self, id: str) -> None:
        self._buffers.pop(id, None)
        self._ended_utterances.discard(id)
        super().drop(id)

    def _queue_chunks(self, id: str, flush: bool) -> None:
        for chunk in self._buffers[id].take_chunks(flush):
            super().add(id, chunk)


class WindowedCodecVocoder(WindowedVocoder):
    """Decodes windows with the codec's own library. `dtype: auto` is float32."""

    default_max_batch_frames = 1024

    def __init__(self, setup: Setup, spec: CodecSpec, args: CodecArgs) -> None:
        from omni_serve.generation.torch.placement import Placement
        from omni_serve.models.codec_lm.decoders import load_window_decoder

        if args.graphs is True:
            raise ConfigError(
                f"{setup.name}.engine_args.graphs: {spec.kind} is decoded in windows, "
                "so it cannot run as a graph. Use auto or false"
            )
        stage = setup.stage
        if stage.dtype == "auto":
            stage = stage.model_copy(update={"dtype": "float32"})
        super().__init__(replace(setup, stage=stage))
        self._spec = spec
        self._chunking = args.chunking(spec, spec.frames_in(_FIRST_WINDOWED_CHUNK_SECONDS))
        self.sample_rate = spec.sample_rate
        self.samples_per_frame = spec.samples_per_frame
        self.left_context = spec.left_context
        crossfade_frames = math.ceil(CROSSFADE_SAMPLES / spec.samples_per_frame)
        self.right_context = spec.right_context + crossfade_frames
        placement = Placement.of(stage)
        self._device = placement.devices[0]
        self._decode_windows = load_window_decoder(str(stage.model), spec, placement)

    def add(self, id: str, payload: Payload) -> None:
        super().add(id, {**payload, "codes": _checked_codes(payload, self._spec)})

    def chunk_frames(self, request: Request, num_decoded: int) -> int:
        # The cuts change the audio a little, so a batch request has the same as a live one.
        return next_chunk_size(self._chunking, num_decoded, live=True)

    def batch_key(self, request: Request) -> Hashable:
        """SNAC draws noise for a whole batch at once, so each request is decoded alone."""
        if self._spec.kind == "snac":
            return request.id
        return None

    def decode(self, windows: Sequence[FrameWindow]) -> np.ndarray:
        import torch

        first = windows[0]
        torch.manual_seed(np.random.default_rng([first.request.seed, first.start]).integers(2**63))
        codes = torch.tensor(np.stack([window.frames for window in windows]), device=self._device)
        with torch.inference_mode():
            samples = self._decode_windows(codes)
        return samples.reshape(len(windows), -1).float().cpu().numpy().copy()


def _checked_codes(payload: Payload, spec: CodecSpec) -> np.ndarray:
    """Return the payload's codes. On a GPU, one outside its table would end the process."""
    codes = np.asarray(payload["codes"])
    most = sum(spec.codes_per_frame)
    if codes.size == 0:
        return np.zeros((0, most), np.int64)
    fewest = most if spec.needs_all_codebooks else 1
    is_shaped = codes.ndim == 2 and fewest <= codes.shape[1] <= most and codes.dtype.kind in "iu"
    if not is_shaped or codes.min() < 0 or codes.max() >= spec.codebook_size:
        raise PayloadError(
            f"codes must have a row of {fewest} to {most} integers for each frame, each from 0 to "
            f"{spec.codebook_size - 1}"
        )
    return codes.astype(np.int64)
