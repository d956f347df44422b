"""The Qwen3-TTS talker's networks, on torch or in int8, with its prompt and inputs.

After the prompt, each input is a frame's embedding plus that of one token of the text.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import nn

from omni_serve.engines.base import Setup
from omni_serve.generation.frames.backbone import Int8Backbone, TorchBackbone
from omni_serve.generation.frames.codes import (
    CodecModel,
    CodePredictor,
    Int8CodePredictor,
    PredictorSampling,
    TorchCodePredictor,
)
from omni_serve.generation.frames.model import EmbeddedPrompt
from omni_serve.generation.frames.utterance import Utterance
from omni_serve.generation.loader import choose_runner
from omni_serve.generation.torch.prepack import prepack
from omni_serve.kernels.llama.config import DecoderConfig
from omni_serve.kernels.llama.decoder import Int8Decoder
from omni_serve.loading.checkpoint import checkpoint_folder, read_json
from omni_serve.models.qwen3_tts import networks
from omni_serve.models.qwen3_tts.checkpoint import TTSCheckpoint
from omni_serve.models.qwen3_tts.speaker import SpeakerPrompt
from omni_serve.types.request import SAMPLE_RATE

_CONTROL_TOKENS = 1024
"""How many ids at the end of the talker's vocabulary are not codes."""
_CPU_BUDGET = 96
"""Positions a step. With more, a long recording's prompt would hold up the speech under way."""
_INT8_MODULES = (
    "model.layers",
    "code_predictor.model.layers",
    "code_predictor.lm_head",
    "code_predictor.small_to_mtp_projection",
)
"""The parts of the talker that the kernels compute, and that torch therefore does not load."""
_TTS_CONFIG_KEYS = (
    "code_predictor_config",
    "num_code_groups",
    "position_id_per_seconds",
    "text_hidden_size",
    "text_vocab_size",
    "spk_id",
    "spk_is_dialect",
    "codec_language_id",
    "codec_bos_id",
    "codec_eos_token_id",
    "codec_pad_id",
    "codec_think_id",
    "codec_nothink_id",
    "codec_think_bos_id",
    "codec_think_eos_id",
    # `networks` has checked that this amounts to plain RoPE.
    "rope_scaling",
)
"""The keys that the talker's and the predictor's configurations have beyond a Qwen3 decoder's."""


@dataclass(frozen=True)
class _LoadedTalker:
    modules: nn.ModuleDict
    backbone: TorchBackbone | Int8Backbone
    predictor: CodePredictor


class TTSTalkerModel(CodecModel[SpeakerPrompt]):
    min_frames = 2

    def __init__(self, checkpoint: TTSCheckpoint, setup: Setup, role: Sequence[int]) -> None:
        """`role` is the tokens that open an assistant's turn."""
        talker = choose_runner(
            setup,
            load_int8=partial(_load_int8, checkpoint, setup),
            load_torch=partial(_load_torch, checkpoint),
        )
        modules = talker.modules
        super().__init__(
            talker.backbone, modules.codec_head, modules.model.codec_embedding, talker.predictor
        )
        self._text_table = modules.model.text_embedding
        self._text_projection = modules.text_projection
        self._role = role
        self._text_bos = checkpoint.config["tts_bos_token_id"]
        self._config = checkpoint.config["talker_config"]
        self.num_codes = self.vocab_size - _CONTROL_TOKENS
        self.eos_ids = [self._config["codec_eos_token_id"]]
        self.frame_seconds = checkpoint.codec_config["decode_upsample_rate"] / SAMPLE_RATE
        if self.device.type == "cpu":
            self.budget = _CPU_BUDGET

    def prompt(self, utterance: Utterance[SpeakerPrompt]) -> EmbeddedPrompt:
        """Embed the prompt, which is the sum of a text track and a shorter codec track.

        text:   instruction  role  pad ...          text BOS   example's text, then the part's ...
        codec:                     language, voice  codec pad  codec BOS, then the example's frames

        The example is a clone's recording, or an earlier part of a designed voice. With
        `whole_text`, codec padding comes before the codec BOS, until all of the text has been read.
        """
        speaker = utterance.prompt
        voice = self._embed_voice(speaker)
        padding = [utterance.pad] * (len(voice) - 1)
        text = [*speaker.instruction, *self._role, *padding, self._text_bos]

        example_text, example_frames = speaker.example(utterance.number)
        utterance.text.extendleft(reversed(example_text))
        read_ahead = len(utterance.text) if speaker.whole_text else 0
        controls = [self._config["codec_pad_id"]] * read_ahead + [self._config["codec_bos_id"]]
        codec_rows = [voice, self.embed_first_codes(controls)]
        if len(example_frames):
            codec_rows.append(self.embed_frames(torch.tensor(example_frames, device=self.device)))
        text += [utterance.next_text() for _ in range(len(controls) + len(example_frames))]

        embeddings = self._embed_text(torch.tensor(text, device=self.device))
        codec_track = torch.cat(codec_rows)
        embeddings[-len(codec_track) :] += codec_track
        return EmbeddedPrompt(embeddings)

    def embed(self, frames: torch.Tensor, text: torch.Tensor) -> torch.Tensor:
        return self.embed_frames(frames) + self._embed_text(text)

    def _embed_voice(self, speaker: SpeakerPrompt) -> torch.Tensor:
        """The start of the codec's track: the language, then the preset or the x-vector."""
        config = self._config
        if speaker.language is None:
            ids = [config["codec_nothink_id"], config["codec_think_bos_id"]]
        else:
            ids = [config["codec_think_id"], config["codec_think_bos_id"], speaker.language]
        ids.append(config["codec_think_eos_id"])
        if speaker.preset is not None:
            ids.append(speaker.preset)
        rows = [self.embed_first_codes(ids)]
        if speaker.recording:
            x_vector = speaker.recording.x_vector.result()
            rows.append(self.tensor(x_vector)[None])
        rows.append(self.embed_first_codes([config["codec_pad_id"]]))
        return torch.cat(rows)

    def _embed_text(self, tokens: torch.Tensor) -> torch.Tensor:
        return self._text_projection(self._text_table(tokens).to(self.dtype))


def _load_modules(
    checkpoint: TTSCheckpoint, dtype: torch.dtype, without: Sequence[str] = ()
) -> nn.ModuleDict:
    build = partial(networks.talker, checkpoint.config["talker_config"])
    files = checkpoint.talker_files()
    return checkpoint.load(build, files, "talker.", dtype, without_modules=without)


def _load_torch(checkpoint: TTSCheckpoint) -> _LoadedTalker:
    modules = _load_modules(checkpoint, checkpoint.placement.dtype)
    prepack(modules)
    predictor = TorchCodePredictor(
        modules.code_predictor.model,
        modules.code_predictor.lm_head,
        modules.code_predictor.model.codec_embedding,
        _predictor_sampling(checkpoint),
        modules.code_predictor.small_to_mtp_projection,
    )
    return _LoadedTalker(modules, TorchBackbone(modules.model), predictor)


def _load_int8(checkpoint: TTSCheckpoint, setup: Setup) -> _LoadedTalker:
    config = checkpoint.config["talker_config"]
    backbone_config = _decoder_config(config)
    num_codebooks = config["num_code_groups"]
    predictor_config = _decoder_config(config["code_predictor_config"])
    predictor_config = replace(predictor_config, max_positions=num_codebooks)
    projection = None
    if predictor_config.hidden_size != backbone_config.hidden_size:
        projection = "talker.code_predictor.small_to_mtp_projection"

    modules = _load_modules(checkpoint, Int8Backbone.dtype, without=_INT8_MODULES)
    weights = checkpoint.talker_weights()
    backbone = Int8Decoder(
        backbone_config, weights, max_threads=setup.threads, prefix="talker.model."
    )
    predictor_decoder = Int8Decoder(
        predictor_config,
        weights,
        max_threads=setup.threads,
        prefix="talker.code_predictor.model.",
        heads=[f"talker.code_predictor.lm_head.{index}" for index in range(num_codebooks - 1)],
        input_projection=projection,
    )
    tables = modules.code_predictor.model.codec_embedding
    predictor = Int8CodePredictor(predictor_decoder, tables, _predictor_sampling(checkpoint))
    return _LoadedTalker(modules, Int8Backbone(backbone), predictor)


def _decoder_config(config: dict[str, Any]) -> DecoderConfig:
    """Read the talker's or the predictor's configuration. A key that nobody knows is refused."""
    qwen3_config = {key: value for key, value in config.items() if key not in _TTS_CONFIG_KEYS}
    return DecoderConfig.from_dict({**qwen3_config, "model_type": "qwen3"})


def _predictor_sampling(checkpoint: TTSCheckpoint) -> PredictorSampling:
    settings = read_json(checkpoint_folder(checkpoint.model), "generation_config.json")
    if not settings.get("subtalker_dosample", True):
        return PredictorSampling(top_k=1)
    return PredictorSampling(
        top_k=settings.get("subtalker_top_k", 50),
        top_p=settings.get("subtalker_top_p", 1.0),
        temperature=settings.get("subtalker_temperature", 0.9),
    )
