"""The runner of a frame talker whose backbone is on torch, eagerly or as CUDA graphs."""

from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch.nn.functional import pad

from omni_serve.engines.base import Setup
from omni_serve.generation.frames.backbone import TorchBackbone
from omni_serve.generation.frames.model import EmbeddedPrompt, FrameModel, FrameSequence
from omni_serve.generation.frames.runner import FrameChunk, FrameResults, FrameRunner
from omni_serve.generation.sequence import SequenceChunk
from omni_serve.generation.torch.args import TalkerArgs
from omni_serve.generation.torch.decode_graphs import DecodeGraphs
from omni_serve.generation.torch.graphs import StepInput
from omni_serve.generation.torch.kv_cache import KVCachePool, pool_size, probe_layers
from omni_serve.generation.torch.prefill_graphs import PrefillGraphs


class TorchFrameRunner(FrameRunner):
    """Runs the backbone on torch over a KV cache pool.

    With graphs, one reads a step's prompts and another makes its frames.
    """

    pool: KVCachePool

    @torch.inference_mode()
    def __init__(
        self, model: FrameModel[Any], backbone: TorchBackbone, setup: Setup, args: TalkerArgs
    ) -> None:
        super().__init__(model)
        stage = setup.stage
        self.dtype = model.dtype
        self._backbone = backbone
        self._stage = stage
        self._blank = torch.zeros(1, backbone.width, dtype=model.dtype, device=self.device)
        position_ids = torch.zeros(1, backbone.position_columns, device=self.device)
        layers = probe_layers(lambda: backbone.hidden_states(self._blank, position_ids))
        self.pool = KVCachePool(layers, pool_size(layers, args.cache_share, setup))
        self.graphs = DecodeGraphs(
            self._graph_step, backbone.decoder, self.pool, stage, args.graphs
        )
        model.fixed_shapes = self.graphs.enabled
        self.graphs.capture(self.padding_inputs)
        budget = stage.max_batch_tokens or self.budget
        self.prefill_graphs = PrefillGraphs(backbone.hidden_states, self.graphs, budget)
        self.prefill_graphs.capture(partial(_padded, self._blank, position_ids))

    def admit(self, sequence: FrameSequence) -> int:
        prefix = sequence.prefix
        if prefix is None:
            return 0
        self.pool.append_blocks(sequence.id, prefix.blocks, prefix.length)
        return prefix.length

    def drop(self, id: str) -> None:
        """All of a sequence's state is in the pool, from which the loop drops it."""

    @torch.inference_mode()
    def step(self, chunks: list[FrameChunk]) -> FrameResults:
        graphed = []
        others = []
        for chunk in chunks:
            sequence = chunk.sequence
            if not chunk.sample or not self.graphs.fits(sequence.id, chunk.count):
                others.append(chunk)
                continue
            # A graph makes even the first frame, from the last position of the prompt.
            graphed.append(sequence)
            if chunk.count > 1:
                others.append(SequenceChunk(sequence, chunk.start, chunk.count - 1, sample=False))

        if not graphed:
            return super().step(others)
        # These come first: reading a prompt's end back would wait for the prompts' pass on a GPU.
        inputs = self._graph_inputs(graphed, self.graphs.padded_rows(len(graphed)))
        results: FrameResults = {}
        if others:
            results = super().step(others)
        frames = self.graphs.run([sequence.id for sequence in graphed], inputs)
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
        ids = [chunk.sequence.id for chunk in chunks]
        if not sampled_rows and self.prefill_graphs.fits(ids, counts):
            tokens = self.prefill_graphs.padded_tokens(len(embeddings))
            inputs = _padded(embeddings, torch.from_numpy(position_ids), tokens)
            return self.prefill_graphs.run(ids, counts, inputs)[:0]
        with self.pool.pack(ids, counts):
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


def _padded(embeddings: torch.Tensor, position_ids: torch.Tensor, tokens: int) -> list[StepInput]:
    """The backbone's inputs for a packed row, filled up with zeros to so many positions."""
    missing = (0, 0, 0, tokens - len(embeddings))
    return [pad(embeddings, missing), pad(position_ids, missing)]
