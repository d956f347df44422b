"""Frames that are a codec's codes: a head chooses the first, and a code predictor the others."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import nn
from transformers import PreTrainedModel

from omni_serve.config.schema import Sampling
from omni_serve.generation.frames.backbone import Int8Backbone, TorchBackbone
from omni_serve.generation.frames.model import FrameModel, FrameSequence
from omni_serve.generation.frames.utterance import PromptT, Utterance
from omni_serve.generation.sampling import Sampler, not_finite, uniform
from omni_serve.generation.torch.attention import GrowingKVCache, packed, use_attention
from omni_serve.generation.torch.graphs import StepInput
from omni_serve.generation.torch.sampling import (
    NOT_FINITE,
    SamplingBatch,
    draw,
    gumbel,
    optional_tensor,
    sample_batch,
)
from omni_serve.kernels.int8.kv_cache import BlockKVCache
from omni_serve.kernels.llama.decoder import DecoderInput, Int8Decoder

PredictorPass = Callable[[torch.Tensor, int], torch.Tensor]
"""Takes one frame's new inputs, `[rows, count, width]`, and the index of the head whose float32
logits it returns. The first pass has two inputs, and each later pass one."""


@dataclass(frozen=True)
class PredictorSampling:
    """A code predictor's settings, which are the checkpoint's and not the request's."""

    top_k: int
    top_p: float = 1.0
    temperature: float = 1.0


class CodePredictor(ABC):
    """A small decoder that chooses a frame's further codes in turn, each with a head of its own.

    `tables` embed those codes, in the width of the talker's backbone.
    """

    def __init__(self, tables: Sequence[nn.Embedding], sampling: PredictorSampling) -> None:
        self.tables = tables
        self.noise_shape = (len(tables), tables[0].num_embeddings)
        self._sampling = sampling

    @abstractmethod
    def begin_frame(self, rows: int) -> PredictorPass:
        """Start a batch of frames with an empty KV cache."""

    def use_threads(self, threads: int) -> None:  # noqa: B027 (torch's are set by the backbone)
        """Set how many cores the next frames may use."""

    def predict(
        self,
        states: torch.Tensor,
        first_embeddings: torch.Tensor,
        greedy: torch.Tensor,
        noise: torch.Tensor | None,
    ) -> torch.Tensor:
        """Choose the further codes from the backbone's states and the first codes' embeddings.

        Rows that are `greedy` take the likeliest codes. `noise` is uniform, `[rows, *noise_shape]`,
        and may be None if all rows are. A code whose scores are not all finite is `NOT_FINITE`.
        """
        if noise is not None:
            noise = gumbel(noise)
        next_logits = self.begin_frame(len(states))
        inputs = torch.stack([states, first_embeddings], 1)
        codes: list[torch.Tensor] = []
        all_logits = []
        for head in range(len(self.tables)):
            if codes:
                inputs = self.tables[head - 1](codes[-1]).to(states.device)
            logits = next_logits(inputs, head)
            all_logits.append(logits)
            code = logits.argmax(-1, keepdim=True)
            if noise is not None:
                code = torch.where(greedy, code, self.draw(logits, noise[:, head]))
            codes.append(code)
        is_finite = torch.stack(all_logits, 1).isfinite().all(-1)
        return torch.where(is_finite, torch.cat(codes, 1), NOT_FINITE)

    def draw(self, logits: torch.Tensor, gumbel_noise: torch.Tensor) -> torch.Tensor:
        sampling = self._sampling
        if sampling.temperature != 1:
            logits = logits / sampling.temperature
        top_k = min(sampling.top_k or logits.shape[1], logits.shape[1])
        if sampling.top_p < 1:
            return draw(logits, gumbel_noise, top_k, top_p=sampling.top_p)
        return draw(logits, gumbel_noise, top_k)


class TorchCodePredictor(CodePredictor):
    """Runs a transformers decoder. `projection` takes the talker's width to the decoder's."""

    def __init__(
        self,
        decoder: PreTrainedModel,
        heads: Sequence[nn.Linear],
        tables: Sequence[nn.Embedding],
        sampling: PredictorSampling,
        projection: nn.Module | None = None,
    ) -> None:
        super().__init__(tables, sampling)
        use_attention(decoder)
        self._decoder = decoder
        self._heads = heads
        self._projection = projection or nn.Identity()
        positions = torch.arange(len(heads) + 1, device=decoder.norm.weight.device)[None]
        self._cos, self._sin = decoder.rotary_emb(decoder.norm.weight, positions)

    def begin_frame(self, rows: int) -> PredictorPass:
        cache = GrowingKVCache(len(self._heads) + 1)

        def next_logits(inputs: torch.Tensor, head: int) -> torch.Tensor:
            count = inputs.shape[1]
            positions = slice(head + 2 - count, head + 2)
            rope = (self._cos[:, positions], self._sin[:, positions])
            hidden = self._projection(inputs)
            with packed([cache], [count]):
                for layer in self._decoder.layers:
                    hidden = layer(hidden, position_embeddings=rope)
            logits = self._heads[head](self._decoder.norm(hidden[:, -1]))
            return logits.float().to(inputs.device)

        return next_logits


class Int8CodePredictor(CodePredictor):
    """Runs on the int8 kernels. `decoder` has the heads, and any projection of its inputs."""

    def __init__(
        self, decoder: Int8Decoder, tables: Sequence[nn.Embedding], sampling: PredictorSampling
    ) -> None:
        super().__init__(tables, sampling)
        self._decoder = decoder
        self._caches: list[BlockKVCache] = []
        """One for each row of the largest batch so far. Every frame uses them again."""
        self._threads = 1

    def use_threads(self, threads: int) -> None:
        self._threads = threads

    def begin_frame(self, rows: int) -> PredictorPass:
        while len(self._caches) < rows:
            self._caches.append(self._decoder.new_cache())
        caches = self._caches[:rows]
        for cache in caches:
            cache.truncate(0)

        def next_logits(inputs: torch.Tensor, head: int) -> torch.Tensor:
            batch = list(map(DecoderInput, caches, inputs.numpy()))
            output = self._decoder.forward(batch, head=head, threads=self._threads)
            return torch.from_numpy(output.logits)

        return next_logits


class CodecModel(FrameModel[PromptT]):
    """A talker whose frames are codes. `head` and `table` serve a frame's first code."""

    num_codes: int
    """The ids from here up are control tokens, of which only `eos_ids` are ever chosen."""
    eos_ids: Collection[int]
    penalized_ids: Sequence[int] = ()
    """The ids that the repetition penalty counts as seen from the start."""
    min_frames = 0
    """An utterance cannot end before it has this many frames."""

    def __init__(
        self,
        backbone: TorchBackbone | Int8Backbone,
        head: nn.Linear,
        table: nn.Embedding,
        predictor: CodePredictor | None = None,
    ) -> None:
        super().__init__(backbone)
        self.head = head
        self.predictor = predictor
        self.vocab_size: int = head.out_features
        self.tables = [table]
        if predictor is not None:
            self.tables += predictor.tables
        self.blank_frame = np.zeros(len(self.tables), np.int64)

    def embed_first_codes(self, ids: Sequence[int]) -> torch.Tensor:
        """Embed first codes or control tokens, for a prompt."""
        return self.tables[0](torch.tensor(ids, device=self.device)).to(self.device)

    def embed_frames(self, frames: torch.Tensor) -> torch.Tensor:
        """Sum the embeddings of each frame's codes, from `[frames, codes]`."""
        columns = zip(self.tables, frames.unbind(1), strict=True)
        return torch.stack([table(codes).to(self.device) for table, codes in columns], 1).sum(1)

    def new_sampler(self, sampling: Sampling, key: tuple[int, ...]) -> Sampler:
        return Sampler(sampling, key, self.penalized_ids)

    def sampling_inputs(self, sequences: list[FrameSequence], rows: int) -> list[StepInput]:
        banned = np.tile(self._banned, (rows, 1))
        greedy = np.ones((rows, 1), bool)
        noise = None
        draws = any(sequence.sampler.sampling.temperature for sequence in sequences)
        if self.predictor and (draws or self.fixed_shapes):
            noise = np.full((rows, *self.predictor.noise_shape), 0.5, np.float32)
        for row, sequence in enumerate(sequences):
            if len(sequence.frames) < self.min_frames:
                banned[row, list(self.eos_ids)] = True
            if noise is not None and sequence.sampler.sampling.temperature:
                frame_number = len(sequence.frames) + 1
                # The final 1 keeps this noise apart from that of the first codes.
                key = (*sequence.sampler.key, frame_number, 1)
                noise[row] = uniform(key, noise.shape[1:])
                greedy[row] = False
        samplers = [sequence.sampler for sequence in sequences]
        positions = [sequence.length for sequence in sequences]
        first_codes = SamplingBatch.of(samplers, positions, banned, self.fixed_shapes)
        return [torch.from_numpy(greedy), optional_tensor(noise), *first_codes]

    def sample(self, states: torch.Tensor, *inputs: StepInput) -> torch.Tensor:
        greedy, noise, *first_codes = inputs
        logits = self.head(states).to(self.device)
        first = sample_batch(logits, SamplingBatch._make(first_codes))
        if self.predictor is None:
            return first[:, None]
        embeddings = self.tables[0](first.clamp(min=0)).to(self.device)
        further = self.predictor.predict(states, embeddings, greedy, noise)
        return torch.cat([first[:, None], further], 1)

    def record(self, frame: np.ndarray, sampler: Sampler) -> None:
        if NOT_FINITE in frame:
            raise not_finite()
        sampler.record(int(frame[0]))

    def has_ended(self, utterance: Utterance[PromptT], frames: list[np.ndarray]) -> bool:
        return int(frames[-1][0]) in self.eos_ids

    def use_threads(self, threads: int) -> None:
        super().use_threads(threads)
        if self.predictor is not None:
            self.predictor.use_threads(threads)

    @cached_property
    def _banned(self) -> np.ndarray:
        """A flag for each id that is never a first code."""
        banned = np.arange(self.vocab_size) >= self.num_codes
        banned[list(self.eos_ids)] = False
        return banned
