"""The runners of frame talkers. A step embeds, runs the backbone, and samples each due frame."""

from abc import abstractmethod
from typing import Any

import numpy as np
import torch

from omni_serve.config.schema import Sampling
from omni_serve.errors import InvalidRequest
from omni_serve.generation.frames.backbone import Int8Backbone
from omni_serve.generation.frames.model import FrameModel, FrameSequence
from omni_serve.generation.frames.utterance import Utterance
from omni_serve.generation.runner import Runner
from omni_serve.generation.sequence import SequenceChunk
from omni_serve.generation.torch.graphs import on_device
from omni_serve.kernels.int8.kv_cache import BlockKVCache
from omni_serve.kernels.llama.decoder import DecoderInput
from omni_serve.types.request import Request

FrameChunk = SequenceChunk[FrameSequence]
FrameResults = dict[str, np.ndarray | Exception]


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
        room = self.context_length - prompt.length
        if room <= 0:
            raise InvalidRequest(
                f"the talker's prompt has {prompt.length} positions, and its maximum "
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
        pieces = [
            chunk.sequence.embeddings(chunk.start, chunk.end).to(self.device)
            for chunk in prefilling
        ]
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

    dtype = "int8"

    def __init__(self, model: FrameModel[Any], backbone: Int8Backbone) -> None:
        super().__init__(model)
        self._backbone = backbone
        self.caches: dict[str, BlockKVCache] = {}

    def admit(self, sequence: FrameSequence) -> int:
        cache = self._backbone.decoder.new_cache(sequence.length)
        if sequence.prefix is not None:
            cache.append_blocks(sequence.prefix.blocks, sequence.prefix.length)
        self.caches[sequence.id] = cache
        return cache.length

    def hidden_states(self, chunks: list[FrameChunk], embeddings: torch.Tensor) -> torch.Tensor:
        pieces = embeddings.split([chunk.count for chunk in chunks])
        batch = [
            DecoderInput(self.caches[chunk.sequence.id], piece.numpy(), int(chunk.sample))
            for chunk, piece in zip(chunks, pieces, strict=True)
        ]
        return self._backbone.hidden_states(batch)

    def drop(self, id: str) -> None:
        self.caches.pop(id, None)
