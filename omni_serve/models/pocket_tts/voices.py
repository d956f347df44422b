"""Makes the prefix of each voice, once: a preset is read from its file, and a clone is computed."""

from collections.abc import Callable, Mapping
from concurrent.futures import Future
from functools import cached_property, partial

import numpy as np
import torch

from omni_serve.errors import ConfigError, InvalidRequest
from omni_serve.generation.frames.backbone import KVPrefix
from omni_serve.generation.frames.background_cache import BackgroundCache
from omni_serve.loading import hub
from omni_serve.loading.weights import Weights
from omni_serve.models.pocket_tts.checkpoint import PocketCheckpoint
from omni_serve.models.pocket_tts.codec import RecordingEncoder
from omni_serve.models.pocket_tts.config import BackboneConfig
from omni_serve.models.pocket_tts.model import PocketModel
from omni_serve.models.pocket_tts.weights import LayerReader, pairs_to_halves
from omni_serve.types.request import SAMPLE_RATE
from omni_serve.types.voice import Voice

MAX_RECORDING_SECONDS = 30
"""The rest of a recording is left out, as its makers' server does."""

_CACHE_BYTES = 1 << 30
"""Presets and clones each keep as many voices as would take this at their longest, in float32."""
_WINDOW_SAMPLES = SAMPLE_RATE // 50
_PAUSE_SAMPLES = 4 * _WINDOW_SAMPLES
_SILENCE_DECIBELS = -35


class VoicePrefixes:
    """Presets and clones have a thread each, so that neither waits for the other."""

    def __init__(
        self,
        checkpoint: PocketCheckpoint,
        presets: Mapping[str, str],
        model: PocketModel,
        reader: LayerReader,
        wake: Callable[[], None],
    ) -> None:
        self._checkpoint = checkpoint
        self._presets = presets
        self._model = model
        self._reader = reader
        backbone = checkpoint.config.flow_lm.transformer
        position_bytes = 2 * 4 * backbone.num_layers * backbone.kv_heads * backbone.head_dim
        longest = position_bytes * MAX_RECORDING_SECONDS / model.frame_seconds
        max_voices = max(1, int(_CACHE_BYTES / longest))
        self._preset_cache: BackgroundCache[KVPrefix] = BackgroundCache(max_voices, wake)
        self._clone_cache: BackgroundCache[KVPrefix] = BackgroundCache(max_voices, wake)

    def preset(self, name: str) -> Future[KVPrefix]:
        if name not in self._presets:
            known = ", ".join(self._presets) or "none, so give a recording"
            raise InvalidRequest(f"no voice {name[:100]!r}: the model has {known}", "voice")
        return self._preset_cache.acquire(name, partial(self._read_preset, name))

    def clone(self, voice: Voice) -> Future[KVPrefix]:
        return self._clone_cache.acquire(voice.digest, partial(self._read_recording, voice.samples))

    def release(self, prefix: Future[KVPrefix]) -> None:
        """Call it at the request's end, for each prefix that the request was given."""
        self._preset_cache.release(prefix)
        self._clone_cache.release(prefix)

    @cached_property
    def _encoder(self) -> RecordingEncoder:
        """It is loaded for the first clone, since many servers never make one."""
        return RecordingEncoder(self._checkpoint.config.mimi, self._reader).to(self._model.device)

    @torch.inference_mode()
    def _read_recording(self, samples: np.ndarray) -> KVPrefix:
        samples = end_on_a_pause(samples[: MAX_RECORDING_SECONDS * SAMPLE_RATE])
        embeddings = self._model.embed_voice(self._encoder(samples))
        return self._model.backbone.read_prefix(embeddings)

    def _read_preset(self, name: str) -> KVPrefix:
        config = self._checkpoint.config.flow_lm.transformer
        try:
            path = self._checkpoint.fetch(self._presets[name])
            with hub.reading(path):
                keys, values = _stored_states(Weights(path), config)
        except ConfigError as error:
            raise InvalidRequest(f"cannot load the voice {name}: {error}", "voice") from error
        return self._model.backbone.prefix_of(keys, values)


def end_on_a_pause(samples: np.ndarray) -> np.ndarray:
    """Make a recording end in a short silence, as the voices in the model's training did.

    After speech that is cut off, each piece begins with a burst. After a long silence, it is late.
    """
    whole_windows = samples[: len(samples) - len(samples) % _WINDOW_SAMPLES]
    powers = np.square(whole_windows).reshape(-1, _WINDOW_SAMPLES).mean(1)
    is_audible = powers > powers.max() * 10 ** (_SILENCE_DECIBELS / 10)
    if not is_audible.any():
        message = f"the first {MAX_RECORDING_SECONDS} seconds of the recording are silent"
        raise InvalidRequest(message, "voice")
    end = (np.flatnonzero(is_audible)[-1] + 1) * _WINDOW_SAMPLES
    ended = np.pad(samples[:end], (0, _PAUSE_SAMPLES))
    ended[end - _WINDOW_SAMPLES : end] *= np.linspace(1, 0, _WINDOW_SAMPLES, dtype=np.float32)
    return ended


def _stored_states(file: Weights, config: BackboneConfig) -> tuple[np.ndarray, np.ndarray]:
    """A preset's keys and values, as `prefix_of` takes them."""
    misfit = ConfigError(
        "it was not made by this model. A voice suits only the weights that made it"
    )
    names = [f"transformer.layers.{index}.self_attn" for index in range(config.num_layers)]
    if {name for name in file.shapes if name.endswith("/cache")} != {f"{n}/cache" for n in names}:
        raise misfit
    layers = []
    for name in names:
        if f"{name}/offset" in file:
            length = file.stored(f"{name}/offset").item()
        else:  # Older files tell the length by that of a tensor.
            length = len(file.stored(f"{name}/current_end"))
        # The positions beyond the length are spare room, and may hold anything.
        states = file.floats(f"{name}/cache")[:, :, :length]
        is_valid = states.shape == (2, 1, length, config.kv_heads, config.head_dim)
        if not is_valid or length < 1 or not np.isfinite(states).all():
            raise misfit
        layers.append(states[:, 0])
    keys, values = np.stack(layers, 1)
    return keys[..., pairs_to_halves(1, config.head_dim)], values
