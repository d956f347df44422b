"""The talkers' prompts. Each later input is a frame's embedding plus one vector of the text."""

from math import prod
from typing import Any

import numpy as np
import torch

from omni_serve.generation.torch.frames.model import FrameModel, Prompt
from omni_serve.generation.torch.frames.predictor import CodePredictor
from omni_serve.generation.torch.frames.utterance import Utterance
from omni_serve.generation.torch.prepack import prepack
from omni_serve.types.request import SAMPLE_RATE


class Qwen3Model(FrameModel):
    axes = 3

    def __init__(self, talker: Any, config: Any) -> None:
        own = talker.code_predictor
        # transformers fixes top-k and top-p here, whatever the talker's own settings.
        predictor = CodePredictor(
            own.model, own.lm_head, own.model.codec_embedding, top_k=50, top_p=0.8
        )
        super().__init__(talker.model, talker.codec_head, talker.get_input_embeddings(), predictor)
        prepack(talker)
        self._talker, self._config = talker, config.talker_config
        # The last 1,024 ids are control tokens; transformers has that number in its code too.
        self.codes, self.eos_ids = self.vocab_size - 1024, [self._config.codec_eos_token_id]
        self.blank_text = np.zeros(self._config.thinker_hidden_size, np.float32)
        vocoder = config.code2wav_config
        samples = prod([*vocoder.upsample_rates, *vocoder.upsampling_ratios])
        self.frame_seconds = samples / SAMPLE_RATE

    def _project(self, text: torch.Tensor) -> torch.Tensor:
        return self._talker.text_projection(text).to(self.device)

    def prompt(self, utterance: Utterance) -> Prompt:
        config, prompt, text = self._config, utterance.prompt, utterance.next_text()
        opening = [*prompt["header"], *[prompt["tts_pad_embed"]] * 4, prompt["tts_bos_embed"], text]
        rows = self.tensor(np.concatenate([prompt["prompt"], np.stack(opening)]))
        inputs = self._project(rows)
        if len(media := np.flatnonzero(prompt["media_mask"])):
            inputs[media] = self._talker.hidden_projection(rows[media]).to(self.device)
        thinking = config.codec_nothink_id, config.codec_think_bos_id, config.codec_think_eos_id
        controls = [*thinking, prompt["speaker"], config.codec_pad_id, config.codec_bos_id]
        inputs[-len(controls) :] += self.codec_embeds(controls)
        return Prompt(inputs, prompt["positions"])

    def next_inputs(self, frames: torch.Tensor, text: torch.Tensor) -> torch.Tensor:
        return frames + self._project(text)


class Qwen25Model(FrameModel):
    axes = 3
    speaks_last_token = True

    def __init__(self, talker: Any, config: Any) -> None:
        super().__init__(talker.model, talker.codec_head, talker.get_input_embeddings())
        self._talker, vocoder = talker, config.token2wav_config
        self.codes = vocoder.dit_config.num_embeds
        self.eos_ids = talker.codec_pad_token, talker.codec_eos_token
        self.seen_ids = talker.codec_mask_token, talker.codec_pad_token, talker.codec_bos_token
        self.blank_text = np.zeros(config.talker_config.embedding_size, np.float32)
        samples = vocoder.dit_config.repeats * prod(vocoder.bigvgan_config.upsample_rates)
        self.frame_seconds = samples / SAMPLE_RATE

    def prompt(self, utterance: Utterance) -> Prompt:
        talker, prompt = self._talker, utterance.prompt
        # The thinker has chosen `tts_bos_embed` by the speaker.
        opening = [prompt["tts_bos_embed"], utterance.next_text()]
        rows = self.tensor(np.concatenate([prompt["prompt"], opening]))
        rows[-2:] += self.codec_embeds([talker.codec_pad_token, talker.codec_bos_token])
        return Prompt(talker.thinker_to_talker_proj(rows), prompt["positions"])

    def next_inputs(self, frames: torch.Tensor, text: torch.Tensor) -> torch.Tensor:
        return self._talker.thinker_to_talker_proj(frames + text)
