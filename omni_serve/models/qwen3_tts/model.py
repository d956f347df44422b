"""The talker's prompt. Each later input is a frame's embedding plus one token of the text."""

from collections.abc import Sequence
from functools import partial
from typing import Any, cast

import numpy as np
import torch

from omni_serve.engines.base import Setup
from omni_serve.generation.torch.frames.model import FrameModel, Prompt
from omni_serve.generation.torch.frames.predictor import CodePredictor
from omni_serve.generation.torch.frames.utterance import Utterance
from omni_serve.generation.torch.prepack import prepack
from omni_serve.loading.checkpoint import checkpoint_folder, read_json
from omni_serve.loading.weights import Weights
from omni_serve.models.qwen3_tts import networks
from omni_serve.models.qwen3_tts.checkpoint import Checkpoint
from omni_serve.models.qwen3_tts.speaker import Speaker
from omni_serve.types.request import SAMPLE_RATE


class Model(FrameModel):
    min_frames = 2
    blank_text = np.zeros((), np.int64)

    def __init__(self, checkpoint: Checkpoint, setup: Setup, role: Sequence[int]) -> None:
        """`role` is the tokens that open an assistant's turn."""
        config, folder = checkpoint.config, checkpoint_folder(checkpoint.model)
        self._int8 = setup.stage.dtype == "int8"
        build = partial(networks.talker, config["talker_config"], layers=not self._int8)
        talker = checkpoint.load(build, checkpoint.talker_files(), "talker.")
        model, small = talker.model, talker.code_predictor
        predictor: Any = CodePredictor
        if self._int8:
            from omni_serve.generation.torch.frames.int8 import Int8Backbone, Int8Predictor

            model.forward = Int8Backbone(model, Weights(folder, "talker."), setup.threads)
            weights = Weights(folder, "talker.code_predictor.")
            predictor = partial(Int8Predictor, weights, setup.threads)
        else:
            prepack(talker)
        parts = small.model, small.lm_head, small.model.codec_embedding
        predictor = predictor(*parts, project=small.small_to_mtp_projection, **_sampling(folder))
        super().__init__(model, talker.codec_head, model.codec_embedding, predictor)
        self._project, self._role = talker.text_projection, role
        self.frame_seconds = checkpoint.codec_config["decode_upsample_rate"] / SAMPLE_RATE
        self._bos, own = config["tts_bos_token_id"], config["talker_config"]
        names = ("pad", "bos", "think", "nothink", "think_bos", "think_eos")
        self._id = {name: own[f"codec_{name}_id"] for name in names}
        # The last 1,024 ids are control tokens.
        self.codes, self.eos_ids = self.vocab_size - 1024, [own["codec_eos_token_id"]]

    def share(self, threads: int) -> int:
        """How many of a step's cores torch gets. Idle, its threads would spin on int8's."""
        if self._int8:
            self.backbone.forward.threads = cast(Any, self.predictor).threads = threads
        return 1 if self._int8 else threads

    def prompt(self, utterance: Utterance) -> Prompt:
        """Two rows that end together and are added: one of text, and a shorter one of the codec."""
        speaker: Speaker = utterance.prompt
        codec = self._voice(speaker)
        text = [*speaker.instruction, *self._role, *[utterance.pad] * (len(codec) - 1), self._bos]

        said, frames = speaker.example(utterance.number)
        utterance.text.extendleft(reversed(said))
        lead = len(utterance.text) if speaker.whole_text else 0
        rows = [codec, self.codec_embeds([*[self._id["pad"]] * lead, self._id["bos"]])]
        if len(frames):
            rows.append(self.frame_embeds(torch.tensor(frames, device=self.device)))
        text += [utterance.next_text() for _ in range(lead + 1 + len(frames))]

        inputs, codec = self._text(torch.tensor(text, device=self.device)), torch.cat(rows)
        inputs[-len(codec) :] += codec
        return Prompt(inputs)

    def _voice(self, speaker: Speaker) -> torch.Tensor:
        id, language = self._id, [] if speaker.language is None else [speaker.language]
        ids = [id["think" if language else "nothink"], id["think_bos"], *language, id["think_eos"]]
        rows = [self.codec_embeds(ids if speaker.preset is None else [*ids, speaker.preset])]
        if speaker.derived:
            rows.append(self.tensor(speaker.derived[0].result())[None])
        return torch.cat([*rows, self.codec_embeds([id["pad"]])])

    def _text(self, tokens: torch.Tensor) -> torch.Tensor:
        return self._project(self.backbone.text_embedding(tokens).to(self.dtype))

    def next_inputs(self, frames: torch.Tensor, text: torch.Tensor) -> torch.Tensor:
        return frames + self._text(text)


def _sampling(folder: str) -> dict[str, Any]:
    """The code predictor's."""
    given = read_json(folder, "generation_config.json")
    defaults = {"top_k": 50, "top_p": 1.0, "temperature": 0.9}
    sampling = {key: given.get(f"subtalker_{key}", value) for key, value in defaults.items()}
    return sampling if given.get("subtalker_dosample", True) else {"top_k": 1}
