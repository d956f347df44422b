"""A small family whose frames are continuous, in the manner of Pocket TTS.

Its prompt is the whole text. A flow head makes each latent of the hidden state and noise, another
head flags the end, and the utterance goes on for a few frames after that flag.
"""

import math
from functools import partial

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn

from omni_serve.generation.frames.backbone import Int8Backbone, TorchBackbone
from omni_serve.generation.frames.engine import FrameEngine
from omni_serve.generation.frames.model import EmbeddedPrompt, FrameModel
from omni_serve.generation.frames.utterance import Utterance
from omni_serve.generation.loader import choose_runner
from omni_serve.generation.sampling import uniform
from omni_serve.kernels.llama.config import DecoderConfig
from omni_serve.kernels.llama.decoder import Int8Decoder
from omni_serve.loading.weights import Weights
from omni_serve.payload import per_token

WIDTH = 64
LATENT = 8
FRAMES_AFTER_THE_FLAG = 2
CONFIG = {
    "model_type": "llama",
    "vocab_size": 256,
    "hidden_size": WIDTH,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 200,
    "initializer_range": 0.1,
}


class Networks(nn.Module):
    def __init__(self):
        super().__init__()
        self.model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(**CONFIG))
        self.latent_in = nn.Linear(LATENT, WIDTH)
        self.flow = nn.Linear(WIDTH + LATENT, LATENT)
        self.end = nn.Linear(WIDTH, 1)

    def frames(self, states, noise):
        """Each frame is a latent followed by the score of the end."""
        latents = noise + self.flow(torch.cat([states, noise], -1)).tanh()
        return torch.cat([latents, self.end(states)], -1)


def write_checkpoint(folder):
    torch.manual_seed(0)
    networks = Networks().eval().requires_grad_(False)
    networks.end.bias.fill_(-0.7)
    save_file(networks.state_dict(), folder / "model.safetensors")
    return networks


def noise_of(key, index, temperature):
    normal = torch.special.ndtri(torch.from_numpy(uniform((*key, index), LATENT)))
    return normal * math.sqrt(temperature)


class LatentModel(FrameModel):
    frame_seconds = 0.08
    blank_frame = np.zeros(LATENT + 1, np.float32)

    def __init__(self, setup):
        self.networks = Networks().eval().requires_grad_(False)
        self.networks.load_state_dict(load_file(f"{setup.stage.model}/model.safetensors"))
        backbone = choose_runner(
            setup,
            load_int8=partial(self._int8_backbone, setup),
            load_torch=partial(TorchBackbone, self.networks.model),
        )
        super().__init__(backbone)

    def _int8_backbone(self, setup):
        config = DecoderConfig.from_dict(CONFIG)
        return Int8Backbone(Int8Decoder(config, Weights(setup.stage.model), max_threads=1))

    def prompt(self, utterance):
        tokens = torch.tensor(list(utterance.text))
        utterance.text.clear()
        return EmbeddedPrompt(self.networks.model.embed_tokens(tokens))

    def embed(self, frames, text):
        return self.networks.latent_in(frames[:, :LATENT])

    def sampling_inputs(self, sequences, rows):
        noise = torch.zeros(rows, LATENT)
        for row, sequence in enumerate(sequences):
            sampler = sequence.sampler
            noise[row] = noise_of(sampler.key, len(sequence.frames), sampler.sampling.temperature)
        return [noise]

    def sample(self, states, noise):
        return self.networks.frames(states, noise)

    def has_ended(self, utterance, frames):
        return any(frame[-1] > 0 for frame in frames[: -FRAMES_AFTER_THE_FLAG - 1])


class LatentTalker(FrameEngine):
    inputs = ("text",)
    outputs = {"latents": per_token()}
    dtypes = (*FrameEngine.dtypes, "int8")
    sampling_keys = ("temperature", "max_tokens", "seed")

    def load(self):
        return LatentModel(self.setup)

    def add(self, id, payload):
        self.begin(id, Utterance(None, eos=0, pad=0, prompt_items=math.inf))
        self.extend(id, payload["text"].encode())

    def frame_fields(self, id, utterance, frames):
        return {"latents": frames[-1][None, :LATENT]}
