"""The Pocket TTS talker's networks around its backbone.

A prompt is the voice's prefix, all of a piece's text, and a latent that stands for the start. Each
frame is the next latent, followed by the score that says whether the speech is over.
"""

import math
from concurrent.futures import Future
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from omni_serve.engines.base import Setup
from omni_serve.generation.codec.compiled import compile_linears
from omni_serve.generation.frames.backbone import Int8Backbone, KVPrefix
from omni_serve.generation.frames.model import EmbeddedPrompt, FrameModel, FrameSequence
from omni_serve.generation.frames.utterance import Utterance
from omni_serve.generation.torch.graphs import StepInput
from omni_serve.models.pocket_tts.backbone import load_backbone
from omni_serve.models.pocket_tts.config import PocketConfig
from omni_serve.models.pocket_tts.head import FlowHead
from omni_serve.models.pocket_tts.weights import LayerReader, linear_of

_MIN_FRAMES = 6
"""The model is apt to flag the end in the silence before it speaks, so these frames cannot."""
_CPU_BUDGET = 128
"""Positions a step. With more, a crowd of new pieces would hold up the speech under way."""


@dataclass(frozen=True)
class PiecePrompt:
    voice: Future[KVPrefix]
    frames_after_end: int


class PocketModel(FrameModel[PiecePrompt]):
    """All but the backbone stays in float32, because a latent is no token: its errors are heard."""

    speaks_last_frame = True

    def __init__(self, setup: Setup, config: PocketConfig, reader: LayerReader) -> None:
        flow_lm = config.flow_lm
        super().__init__(load_backbone(setup, flow_lm.transformer, reader))
        self.latent_size = config.mimi.quantizer.dimension
        self.frame_seconds = 1 / config.mimi.frame_rate
        self.blank_frame = np.zeros(self.latent_size + 1, np.float32)
        self._end_threshold = config.default_eos_threshold
        if self.device.type == "cpu":
            self.budget = _CPU_BUDGET

        width = flow_lm.transformer.d_model
        state_size = flow_lm.z_dim or width
        self._state_proj: nn.Module = nn.Identity()
        if flow_lm.z_dim:
            self._state_proj = reader.linear("flow_lm.z_proj", width, state_size, bias=False)
        self._end_head = reader.linear("flow_lm.out_eos", state_size, 1)
        self._flow_head = FlowHead(reader, flow_lm.flow, state_size, self.latent_size)
        self._latent_proj = reader.linear(
            "flow_lm.input_linear", self.latent_size, width, bias=False
        )
        start = self._latent_proj(reader.tensor("flow_lm.bos_emb", self.latent_size))
        self._start = start[None].to(self.device, self.dtype)
        self._text_table = _text_table(config, reader).to(self.device, self.dtype)
        self._voice_proj = linear_of(
            reader.tensor("flow_lm.speaker_proj_weight", width, config.mimi.voice_size)
        ).to(self.device)
        self._before_voice = torch.zeros(0, width, device=self.device)
        if flow_lm.insert_bos_before_voice:
            before_voice = reader.tensor("flow_lm.bos_before_voice", 1, 1, width)
            self._before_voice = before_voice[0].to(self.device)
        # These two belong to the vocoder.
        reader.expect("flow_lm.emb_mean", self.latent_size)
        reader.expect("flow_lm.emb_std", self.latent_size)
        reader.refuse_others("flow_lm.")

        each_frame = nn.ModuleList(
            [self._state_proj, self._end_head, self._flow_head, self._latent_proj]
        ).to(self.device)
        if isinstance(self.backbone, Int8Backbone):
            # torch rounds a row differently in each size of batch, and int8 would magnify that.
            compile_linears(each_frame, exact=True)

    def embed_voice(self, latents: torch.Tensor) -> torch.Tensor:
        """The positions of a voice's prefix, from the codec's encoding of a recording."""
        return torch.cat([self._before_voice, self._voice_proj(latents)])

    def prompt(self, utterance: Utterance[PiecePrompt]) -> EmbeddedPrompt:
        *tokens, _ = utterance.text  # The last item is `eos`, for which this model has no token.
        utterance.text.clear()
        text = self._text_table[torch.tensor(tokens, dtype=torch.long, device=self.device)]
        embeddings = torch.cat([text, self._start])
        return EmbeddedPrompt(embeddings, prefix=utterance.prompt.voice.result())

    def embed(self, frames: torch.Tensor, text: torch.Tensor) -> torch.Tensor:
        return self._latent_proj(frames[:, :-1].float()).to(self.dtype)

    def sampling_inputs(self, sequences: list[FrameSequence], rows: int) -> list[StepInput]:
        noise = np.zeros((rows, self.latent_size), np.float32)
        for row, sequence in enumerate(sequences):
            sampler = sequence.sampler
            generator = np.random.default_rng([*sampler.key, len(sequence.frames)])
            deviation = math.sqrt(sampler.sampling.temperature)
            noise[row] = generator.normal(0, deviation, self.latent_size)
        return [torch.from_numpy(noise)]

    def sample(self, states: torch.Tensor, *inputs: StepInput) -> torch.Tensor:
        (noise,) = inputs
        states = self._state_proj(states.float())
        return torch.cat([self._flow_head(states, noise), self._end_head(states)], 1)

    def has_ended(self, utterance: Utterance[PiecePrompt], frames: list[np.ndarray]) -> bool:
        flagged = len(frames) - 1 - utterance.prompt.frames_after_end
        return flagged >= _MIN_FRAMES and bool(frames[flagged][-1] > self._end_threshold)


def _text_table(config: PocketConfig, reader: LayerReader) -> torch.Tensor:
    """Each token's embedding. The small models store the table as a product of two matrices."""
    table = config.flow_lm.lookup_table
    width = config.flow_lm.transformer.d_model
    name = "flow_lm.conditioner"
    rows = reader.tensor(f"{name}.embed.weight", table.n_bins + 1, table.rank or width)
    if table.rank is None:
        return rows
    return rows @ reader.tensor(f"{name}.proj.weight", width, table.rank).T
