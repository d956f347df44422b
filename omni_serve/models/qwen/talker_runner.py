"""The talkers' forward pass. Each input is a frame's embedding plus one vector of the text."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from math import prod
from typing import Any

import numpy as np
import torch

from omni_serve.backends.decoding.runner import Feed
from omni_serve.backends.decoding.sampling import uniform
from omni_serve.backends.torch.attention import use_attention
from omni_serve.backends.torch.prepack import prepack
from omni_serve.backends.torch.runner import PackedRunner
from omni_serve.models.qwen.code_predictor import CodePredictor
from omni_serve.models.qwen.parts import Checkpoint
from omni_serve.models.qwen.thinker_runner import position_ids
from omni_serve.payload import Payload
from omni_serve.payload.tensors import to_torch
from omni_serve.types.request import SAMPLE_RATE

Choices = Mapping[str, tuple[int, tuple[int, ...]]]
"""For each request, the token that it sampled and the key of any further random draws."""


class TalkerRunner(PackedRunner, ABC):
    eos_ids: frozenset[int]
    prompt_ids: Sequence[int] = ()
    """What the repetition penalty counts as seen from the start."""
    speaks_last_token: bool
    """Whether, in transformers, the token that reaches the limit still becomes a frame."""
    frame_seconds: float

    def __init__(self, talker: Any, codes: int, eos_ids: Sequence[int]) -> None:
        super().__init__(talker.model)
        use_attention(self.model)
        self.talker = talker
        self.eos_ids = frozenset(eos_ids)
        self._ruled_out = np.setdiff1d(np.arange(codes, self.vocab_size), eos_ids)
        self._positions: dict[str, np.ndarray] = {}
        self._unfed: dict[str, torch.Tensor] = {}
        self.last_states: dict[str, torch.Tensor] = {}
        self.frame_embeds: dict[str, torch.Tensor] = {}

    @abstractmethod
    def prompt_inputs(self, prompt: Payload, text: np.ndarray, speaker: Any) -> torch.Tensor:
        """The inputs up to and including that of the reply's first token."""

    @abstractmethod
    def next_inputs(self, frames: torch.Tensor, text: torch.Tensor) -> torch.Tensor: ...

    @abstractmethod
    def frames(self, choices: Choices) -> torch.Tensor:
        """Each request's codes for this step. It also fills `frame_embeds`."""

    def mask(self, logits: np.ndarray) -> None:
        logits[self._ruled_out] = -np.inf

    def tensor(self, array: np.ndarray) -> torch.Tensor:
        return to_torch(array, self.device).to(self.model.dtype)

    def codec_embeds(self, tokens: Sequence[int]) -> torch.Tensor:
        embedding = self.talker.get_input_embeddings()
        return embedding(torch.tensor(tokens, device=self.device)).to(self.device)

    @torch.inference_mode()
    def begin(self, id: str, prompt: Payload, text: np.ndarray, speaker: Any) -> int:
        """Returns how many positions there are to prefill."""
        self._positions[id] = prompt["positions"]
        self._unfed[id] = self.prompt_inputs(prompt, text, speaker).to(self.device)
        return len(self._unfed[id])

    @torch.inference_mode()
    def follow(self, texts: Mapping[str, np.ndarray]) -> None:
        frames = torch.stack([self.frame_embeds[id] for id in texts])
        inputs = self.next_inputs(frames, self.tensor(np.stack(list(texts.values()))))
        self._unfed.update(zip(texts, inputs.to(self.device).split(1), strict=True))

    def run(self, feeds: Sequence[Feed], rows: torch.Tensor) -> tuple[torch.Tensor, Any]:
        inputs = []
        for feed in feeds:
            unfed, count = self._unfed[feed.id], len(feed.tokens)
            inputs.append(unfed[:count])
            self._unfed[feed.id] = unfed[count:]
        states = self.model(
            inputs_embeds=torch.cat(inputs)[None],
            position_ids=position_ids(self._positions, feeds).to(self.device),
            use_cache=False,
        ).last_hidden_state[0, rows]
        self.last_states = dict(zip((f.id for f in feeds if f.sample), states, strict=True))
        return self.talker.codec_head(states), None

    def drop(self, id: str) -> None:
        for held in (self._positions, self._unfed, self.last_states, self.frame_embeds):
            held.pop(id, None)
        super().drop(id)


class Qwen3Runner(TalkerRunner):
    speaks_last_token = False

    def __init__(self, checkpoint: Checkpoint, greedy: bool) -> None:
        self._config = config = checkpoint.config.talker_config
        # The last 1,024 ids are control tokens; transformers has that number in its code too.
        codes = config.text_config.vocab_size - 1024
        super().__init__(checkpoint.load("talker"), codes, [config.codec_eos_token_id])
        self.predictor = CodePredictor(self.talker.code_predictor)
        prepack(self.talker)
        self._greedy = greedy
        vocoder = checkpoint.config.code2wav_config
        self.frame_seconds = (
            prod([*vocoder.upsample_rates, *vocoder.upsampling_ratios]) / SAMPLE_RATE
        )

    def _project(self, text: torch.Tensor) -> torch.Tensor:
        return self.talker.text_projection(text).to(self.device)

    def prompt_inputs(self, prompt: Payload, text: np.ndarray, speaker: Any) -> torch.Tensor:
        config = self._config
        opening = [*prompt["header"], *[prompt["tts_pad_embed"]] * 4, prompt["tts_bos_embed"], text]
        rows = self.tensor(np.concatenate([prompt["prompt"], np.stack(opening)]))
        inputs = self._project(rows)
        if len(media := np.flatnonzero(prompt["media_mask"])):
            inputs[media] = self.talker.hidden_projection(rows[media]).to(self.device)
        thinking = config.codec_nothink_id, config.codec_think_bos_id, config.codec_think_eos_id
        controls = [*thinking, speaker, config.codec_pad_id, config.codec_bos_id]
        inputs[-len(controls) :] += self.codec_embeds(controls)
        return inputs

    def next_inputs(self, frames: torch.Tensor, text: torch.Tensor) -> torch.Tensor:
        return frames + self._project(text)

    @torch.inference_mode()
    def frames(self, choices: Choices) -> torch.Tensor:
        predictor = self.predictor
        tokens = [token for token, _ in choices.values()]
        noise = None
        if not self._greedy:
            draws = [uniform(key, predictor.noise_shape) for _, key in choices.values()]
            noise = torch.from_numpy(np.stack(draws)).to(predictor.device)
        states = torch.stack([self.last_states[id] for id in choices]).to(predictor.device)
        others, embeds = predictor(states, self.codec_embeds(tokens).to(predictor.device), noise)
        self.frame_embeds.update(zip(choices, embeds.to(self.device), strict=True))
        return torch.cat([torch.tensor(tokens)[:, None], others.cpu()], 1)


class Qwen25Runner(TalkerRunner):
    speaks_last_token = True

    def __init__(self, checkpoint: Checkpoint) -> None:
        talker, vocoder = checkpoint.load("talker"), checkpoint.config.token2wav_config
        eos_ids = [talker.codec_pad_token, talker.codec_eos_token]
        super().__init__(talker, vocoder.dit_config.num_embeds, eos_ids)
        self.prompt_ids = talker.codec_mask_token, talker.codec_pad_token, talker.codec_bos_token
        samples = vocoder.dit_config.repeats * prod(vocoder.bigvgan_config.upsample_rates)
        self.frame_seconds = samples / SAMPLE_RATE

    def prompt_inputs(self, prompt: Payload, text: np.ndarray, speaker: Any) -> torch.Tensor:
        # The thinker has chosen `tts_bos_embed` by the speaker.
        rows = self.tensor(np.concatenate([prompt["prompt"], [prompt["tts_bos_embed"], text]]))
        rows[-2:] += self.codec_embeds([self.talker.codec_pad_token, self.talker.codec_bos_token])
        return self.talker.thinker_to_talker_proj(rows)

    def next_inputs(self, frames: torch.Tensor, text: torch.Tensor) -> torch.Tensor:
        return self.talker.thinker_to_talker_proj(frames + text)

    @torch.inference_mode()
    def frames(self, choices: Choices) -> torch.Tensor:
        tokens = [token for token, _ in choices.values()]
        self.frame_embeds.update(zip(choices, self.codec_embeds(tokens), strict=True))
        return torch.tensor(tokens)
