"""The Qwen-Omni talkers' prompts and inputs.

After the prompt, each input is a frame's embedding plus one vector of the thinker's reply.
"""

from collections.abc import Callable
from math import prod

import numpy as np
import torch
from transformers import PreTrainedConfig, PreTrainedModel

from omni_serve.generation.frames.backbone import TorchBackbone
from omni_serve.generation.frames.codes import CodecModel, PredictorSampling, TorchCodePredictor
from omni_serve.generation.frames.model import EmbeddedPrompt
from omni_serve.generation.frames.utterance import Utterance
from omni_serve.generation.torch.prepack import prepack
from omni_serve.models.qwen.vocoder import SAMPLE_RATE
from omni_serve.payload import Payload

_POSITION_AXES = 3
"""Time, row and column."""
_QWEN3_CONTROL_TOKENS = 1024
"""They end Qwen3-Omni's vocabulary. transformers, too, has this number in its code."""
_QWEN3_PREDICTOR_SAMPLING = PredictorSampling(top_k=50, top_p=0.8)
"""transformers fixes these, whatever the talker's own settings are."""


class Qwen3TalkerModel(CodecModel[Payload]):
    def __init__(self, talker: PreTrainedModel, config: PreTrainedConfig) -> None:
        predictor = TorchCodePredictor(
            talker.code_predictor.model,
            talker.code_predictor.lm_head,
            talker.code_predictor.model.codec_embedding,
            _QWEN3_PREDICTOR_SAMPLING,
        )
        backbone = TorchBackbone(talker.model, _POSITION_AXES)
        super().__init__(backbone, talker.codec_head, talker.get_input_embeddings(), predictor)
        prepack(talker)
        self._talker = talker
        self._config = config.talker_config
        self.num_codes = self.vocab_size - _QWEN3_CONTROL_TOKENS
        self.eos_ids = [self._config.codec_eos_token_id]
        self.blank_text = np.zeros(self._config.thinker_hidden_size, np.float32)
        vocoder = config.code2wav_config
        frame_samples = prod([*vocoder.upsample_rates, *vocoder.upsampling_ratios])
        self.frame_seconds = frame_samples / SAMPLE_RATE

    def prompt(self, utterance: Utterance[Payload]) -> EmbeddedPrompt:
        config = self._config
        prompt = utterance.prompt
        padding = [prompt["tts_pad_embed"]] * 4
        opening = [*prompt["header"], *padding, prompt["tts_bos_embed"], utterance.next_text()]
        rows = self.tensor(np.concatenate([prompt["prompt"], np.stack(opening)]))
        embeddings = self._project_text(rows)
        media = np.flatnonzero(prompt["media_mask"])
        if len(media):
            embeddings[media] = self._talker.hidden_projection(rows[media]).to(self.device)
        controls = [
            config.codec_nothink_id,
            config.codec_think_bos_id,
            config.codec_think_eos_id,
            prompt["speaker"],
            config.codec_pad_id,
            config.codec_bos_id,
        ]
        embeddings[-len(controls) :] += self.embed_first_codes(controls)
        return EmbeddedPrompt(embeddings, prompt["positions"])

    def embed(self, frames: torch.Tensor, text: torch.Tensor) -> torch.Tensor:
        return self.embed_frames(frames) + self._project_text(text)

    def _project_text(self, text: torch.Tensor) -> torch.Tensor:
        return self._talker.text_projection(text).to(self.device)


class Qwen25TalkerModel(CodecModel[Payload]):
    speaks_last_frame = True

    def __init__(self, talker: PreTrainedModel, config: PreTrainedConfig) -> None:
        backbone = TorchBackbone(talker.model, _POSITION_AXES)
        super().__init__(backbone, talker.codec_head, talker.get_input_embeddings())
        self._talker = talker
        vocoder = config.token2wav_config
        self.num_codes = vocoder.dit_config.num_embeds
        self.eos_ids = [talker.codec_pad_token, talker.codec_eos_token]
        self.penalized_ids = [
            talker.codec_mask_token,
            talker.codec_pad_token,
            talker.codec_bos_token,
        ]
        self.blank_text = np.zeros(config.talker_config.embedding_size, np.float32)
        frame_samples = vocoder.dit_config.repeats * prod(vocoder.bigvgan_config.upsample_rates)
        self.frame_seconds = frame_samples / SAMPLE_RATE

    def prompt(self, utterance: Utterance[Payload]) -> EmbeddedPrompt:
        talker = self._talker
        prompt = utterance.prompt
        # The thinker has chosen `tts_bos_embed` by the speaker.
        opening = [prompt["tts_bos_embed"], utterance.next_text()]
        rows = self.tensor(np.concatenate([prompt["prompt"], opening]))
        rows[-2:] += self.embed_first_codes([talker.codec_pad_token, talker.codec_bos_token])
        return EmbeddedPrompt(talker.thinker_to_talker_proj(rows), prompt["positions"])

    def embed(self, frames: torch.Tensor, text: torch.Tensor) -> torch.Tensor:
        return self._talker.thinker_to_talker_proj(self.embed_frames(frames) + text)


TALKER_MODELS: dict[str, Callable[[PreTrainedModel, PreTrainedConfig], CodecModel[Payload]]] = {
    "qwen3_omni_moe": Qwen3TalkerModel,
    "qwen2_5_omni": Qwen25TalkerModel,
}
