"""The runners of frame talkers. A step embeds, runs the backbone, and samples each due frame."""

from abc import abstractmethod
from itertools import accumulate
from typing import Any

import numpy as np
import torch

from omni_serve.config.schema import Sampling, Stage
from omni_serve.errors import InvalidRequest
from omni_serve.generation.frames.backbone import Int8Backbone, TorchBackbone
from omni_serve.generation.frames.model import EmbeddedPrompt, FrameModel, FrameSequence
from omni_serve.generation.frames.utterance import Utterance
from omni_serve.generation.runner import Runner
from omni_serve.generation.sequence import SequenceChunk
from omni_serve.generation.torch.args import TalkerArgs
from omni_serve.generation.torch.decode_graphs import DecodeGraphs
from omni_serve.generation.torch.graphs import StepInput, on_device
from omni_serve.generation.torch.kv_cache import KVCachePool, pool_size, probe_layers
from omni_serve.kernels.int8.kv_cache import BlockKVCache
from omni_serve.kernels.llama.decoder import DecoderInput
from omni_serve.types.request import Request

FrameChunk = SequenceChunk[FrameSequence]
FrameResults = dict[str, np.ndarray | Exception]


def frame_runner(model: FrameModel[Any], stage: Stage, args: TalkerArgs) -> "FrameRunner":
    """The runner for the kind of backbone that the model was loaded with."""
    if isinstance(model.backbone, Int8Backbone):
        return Int8FrameRunner(model, model.backbone)
    return TorchFrameRunner(model, model.backbone, stage, args)


class FrameRunner(Runner[FrameSequence]):
    """Runs a `FrameModel` eagerly. A subclass runs the backbone and keeps its KV cache."""

    device: torch.device
    # A step's time goes mostly into sampling its frames, so it says little about a prompt's cost.
    paces_prefill = False

    def __init__(self, model: FrameModel[Any]) -> None:
        self.model = model
        self.device = model.device
        self.context_length = model.backbone.context_length
        self.budget = model.budget

    @abstractmethod
    def hidden_states(self, chunks: list[FrameChunk], embeddings: torch.Tensor) -> torch.Tensor:
        """Run the backbone, and return the last hidden state of each chunk that samples."""

    @torch.inference_mode()
    def new_sequence(
        self, request: Request, utterance: Utterance[Any], sampling: Sampling, sent: list[list[Any]]
    ) -> FrameSequence:
        """Make an utterance's sequence. `sent` holds the frames that were sent before a crash."""
        model = self.model
        prompt = model.prompt(utterance)
        room = self.context_length - len(prompt.embeddings)
        if room <= 0:
            raise InvalidRequest(
                f"the talker's prompt has {len(prompt.embeddings)} positions, and its maximum "
                f"context length is {self.context_length}",
                "messages",
            )
        sampler = model.new_sampler(sampling, (request.seed, utterance.number))
        max_frames = min(sampling.max_tokens, room)
        sequence = FrameSequence(
            request.id, sampler, prompt, utterance.next_text, max_frames, request.live
        )
        if sent:
            frames = np.array(sent, model.blank_frame.dtype)
            text = np.array([utterance.next_text() for _ in sent], model.blank_text.dtype)
            spoken = self._embed(torch.from_numpy(frames), torch.from_numpy(text))
            sequence.prefill = torch.cat([prompt.embeddings.to(self.device), spoken])
            for frame in frames:
                model.record(frame, sampler)
                sequence.append(frame)
        return sequence

    @torch.inference_mode()
    def step(self, chunks: list[FrameChunk]) -> FrameResults:
        prefilling = [chunk for chunk in chunks if chunk.sequence.prefill is not None]
        decoding = [chunk for chunk in chunks if chunk.sequence.prefill is None]
        pieces = [self._prefill_of(chunk).to(self.device) for chunk in prefilling]
        if decoding:
            sequences = [chunk.sequence for chunk in decoding]
            pieces.append(self._embed(*self._frames_and_text(sequences, len(sequences))))
        chunks = prefilling + decoding
        states = self.hidden_states(chunks, torch.cat(pieces))

        due = [chunk.sequence for chunk in chunks if chunk.sample]
        if not due:
            return {}
        inputs = on_device(self.model.sampling_inputs(due, len(due)), self.device)
        return self._append(due, self.model.sample(states, *inputs))

    def use_threads(self, threads: int) -> None:
        self.model.use_threads(threads)

    def _prefill_of(self, chunk: FrameChunk) -> torch.Tensor:
        assert chunk.sequence.prefill is not None
        return chunk.sequence.prefill[chunk.start : chunk.end]

    def _frames_and_text(
        self, sequences: list[FrameSequence], rows: int
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Each decoding sequence's last frame and next item of text. Other rows are blank."""
        frames = np.repeat(self.model.blank_frame[None], rows, 0)
        text = np.repeat(self.model.blank_text[None], rows, 0)
        for row, sequence in enumerate(sequences):
            if sequence.prefill is None:
                frames[row] = sequence.frames[-1]
                text[row] = sequence.next_text()
        return torch.from_numpy(frames), torch.from_numpy(text)

    def _embed(self, frames: torch.Tensor, text: torch.Tensor) -> torch.Tensor:
        return self.model.embed(self._as_input(frames), self._as_input(text)).to(self.device)

    def _as_input(self, values: torch.Tensor) -> torch.Tensor:
        if values.is_floating_point():
            return values.to(self.device, self.model.dtype)
        return values.to(self.device)

    def _append(self, sequences: list[FrameSequence], frames: torch.Tensor) -> FrameResults:
        """Give each sequence its row of `frames`."""
        if frames.is_floating_point():
            frames = frames.float()
        # The copy matters: a graph overwrites its result in the next step.
        rows = np.array(frames[: len(sequences)].cpu().numpy(), self.model.blank_frame.dtype)
        results: FrameResults = {}
        for sequence, frame in zip(sequences, rows, strict=True):
            try:
                self.model.record(frame, sequence.sampler)
            except FloatingPointError as error:
                results[sequence.id] = error
                continue
            sequence.prefill = None
            sequence.append(frame)
            results[sequence.id] = frame
        return results


class Int8FrameRunner(FrameRunner):
    """Runs the backbone on the int8 kernels, where each sequence has a KV cache of its own."""

    def __init__(self, model: FrameModel[Any], backbone: Int8Backbone) -> None:
        super().__init__(model)
        self._backbone = backbone
        self.caches: dict[str, BlockKVCache] = {}

    def admit(self, sequence: FrameSequence) -> int:
        self.caches[sequence.id] = self._backbone.decoder.new_cache(sequence.length)
        return 0

    def hidden_states(self, chunks: list[FrameChunk], embeddings: torch.Tensor) -> torch.Tensor:
        pieces = embeddings.split([chunk.count for chunk in chunks])
        batch = [
            DecoderInput(self.caches[chunk.sequence.id], piece.numpy(), int(chunk.sample))
            for chunk, piece in zip(chunks, pieces, strict=True)
        ]
        return self._backbone.hidden_states(batch)

    def drop(self, id: str) -> None:
        self.caches.pop(id, None)


class TorchFrameRunner(FrameRunner):
    """Runs the backbone on torch over a KV cache pool. A whole frame can be one CUDA graph."""

    pool: KVCachePool

    @torch.inference_mode()
    def __init__(
        self, model: FrameModel[Any], backbone: TorchBackbone, stage: Stage, args: TalkerArgs
    ) -> None:
        super().__init__(model)
        self._backbone = backbone
        self._stage = stage
        self._blank = torch.zeros(1, backbone.width, dtype=model.dtype, device=self.device)
        position_ids = torch.zeros(1, backbone.position_columns, device=self.device)
        layers = probe_layers(lambda: backbone.hidden_states(self._blank, position_ids))
        self.pool = KVCachePool(layers, pool_size(layers, args.cache_share, stage.max_batch_size))
        self.graphs = DecodeGraphs(
            self._graph_step, backbone.decoder, self.pool, stage, args.graphs
        )
        self.graphs.capture(self.padding_inputs)

    def admit(self, sequence: FrameSequence) -> int:
        return 0

    def drop(self, id: str) -> None:
        """All of a sequence's state is in the pool, from which the loop drops it."""

    @torch.inference_mode()
    def step(self, chunks: list[FrameChunk]) -> FrameResults:
        graphed = []
        eager = []
        for chunk in chunks:
            sequence = chunk.sequence
            if not chunk.sample or not self.graphs.fits(sequence.id, sequence.length):
                eager.append(chunk)
                continue
            # A graph makes even the first frame, from the last position of the prompt.
            graphed.append(sequence)
            if chunk.count > 1:
                eager.append(SequenceChunk(sequence, chunk.start, chunk.count - 1, sample=False))

        if not graphed:
            return super().step(eager)
        # These come first: reading a prompt's end back would wait for the eager pass on a GPU.
        inputs = self._graph_inputs(graphed, self.graphs.padded_rows(len(graphed)))
        results: FrameResults = {}
        if eager:
            results = super().step(eager)
        longest = max(sequence.length for sequence in graphed)
        frames = self.graphs.run([sequence.id for sequence in graphed], longest, inputs)
        return results | self._append(graphed, frames)

    def hidden_states(self, chunks: list[FrameChunk], embeddings: torch.Tensor) -> torch.Tensor:
        counts = [chunk.count for chunk in chunks]
        position_ids = np.empty((len(embeddings), self._backbone.position_columns), np.float32)
        sampled_rows = []
        for chunk, end in zip(chunks, accumulate(counts), strict=True):
            own_ids = chunk.sequence.position_ids(chunk.start, chunk.count)
            position_ids[end - chunk.count : end] = own_ids
            if chunk.sample:
                sampled_rows.append(end - 1)
        with self.pool.pack([chunk.sequence.id for chunk in chunks], counts):
            on_backbone = torch.from_numpy(position_ids).to(self.device)
            states = self._backbone.hidden_states(embeddings, on_backbone)
        if len(sampled_rows) == len(states):
            return states
        return states[sampled_rows]

    def padding_inputs(self, rows: int) -> list[StepInput]:
        """The inputs of a graph's step that holds no request, with the stage's own sampling."""
        sampler = self.model.new_sampler(self._stage.sampling, (0,))
        prompt = EmbeddedPrompt(torch.zeros(1, self._backbone.width))
        idle = FrameSequence("", sampler, prompt, lambda: 0, max_frames=1, live=False)
        return self._graph_inputs([idle], rows)

    def _graph_inputs(self, sequences: list[FrameSequence], rows: int) -> list[StepInput]:
        """The arguments of `_graph_step`, on the host. Rows beyond the sequences are padding."""
        position_ids = np.zeros((rows, self._backbone.position_columns), np.float32)
        ends_prompt = np.zeros((rows, 1), bool)
        prompt_ends = np.zeros((rows, self._backbone.width), np.float32)
        for row, sequence in enumerate(sequences):
            position_ids[row] = sequence.position_ids(sequence.length - 1, 1)
            if sequence.prefill is not None:
                ends_prompt[row] = True
                prompt_ends[row] = sequence.prefill[-1].float().cpu().numpy()
        return [
            torch.from_numpy(position_ids),
            torch.from_numpy(ends_prompt),
            torch.from_numpy(prompt_ends),
            *self._frames_and_text(sequences, rows),
            *self.model.sampling_inputs(sequences, rows),
        ]

    def _graph_step(
        self,
        position_ids: torch.Tensor,
        ends_prompt: torch.Tensor,
        prompt_ends: torch.Tensor,
        frames: torch.Tensor,
        text: torch.Tensor,
        *sampling_inputs: StepInput,
    ) -> torch.Tensor:
        embeddings = self._embed(frames, text)
        embeddings = torch.where(ends_prompt, prompt_ends.to(embeddings.dtype), embeddings)
        states = self._backbone.hidden_states(embeddings, position_ids)
        return self.model.sample(states, *sampling_inputs)
