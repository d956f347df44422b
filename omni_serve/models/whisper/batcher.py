"""Loads Whisper, and in each step does one kind of model work for all requests that need it."""

import logging
import time
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
import transformers
from cachetools import LRUCache
from transformers.models.whisper.tokenization_whisper import LANGUAGES

from omni_serve.config.schema import Stage
from omni_serve.engines.base import Job, Output, Setup
from omni_serve.errors import ConfigError, InvalidRequest
from omni_serve.generation.torch.placement import Placement, use_threads
from omni_serve.kernels.convolution import parallel_for_each
from omni_serve.kernels.int8.checks import UnsupportedModel
from omni_serve.loading import hub
from omni_serve.loading.checkpoint import checkpoint_folder, read_json
from omni_serve.models.whisper.decoding import WhisperVocabulary
from omni_serve.models.whisper.int8 import Int8Whisper, read_sizes
from omni_serve.models.whisper.model import (
    HOP_LENGTH,
    N_FFT,
    AudioWindow,
    DecoderCall,
    TorchWhisper,
    WhisperBackend,
)
from omni_serve.models.whisper.pauses import FRAMES_PER_SECOND, RATE
from omni_serve.models.whisper.request import ASRRequest, CachedTranscript
from omni_serve.models.whisper.transcriber import VoiceSearch, WhisperTranscriber
from omni_serve.payload import Payload
from omni_serve.vad.silero import Vad

if TYPE_CHECKING:
    from transformers import WhisperConfig

log = logging.getLogger("omni_serve")

MAX_PREPARATION_SECONDS = 0.02
"""After this long on decoding files and finding pauses, a step leaves the rest to the next step."""
CACHED_TRANSCRIPTS = 256


class WhisperBatcher:
    """The model and its open requests. Each `ASRRequest` yields calls, which are batched here."""

    def __init__(self, setup: Setup, model: str, language: str | None, short_windows: bool) -> None:
        use_threads(setup.threads)
        self._model, self.vocabulary, self.dtype = _load(setup.stage, model)
        self.device = str(self._model.device)
        Vad().feed(np.zeros(RATE))  # This loads Silero, or says at the start that it cannot.
        self._short_windows = short_windows
        if short_windows:
            self._model.precompute_padding()
        self._default_language = None
        if language:
            try:
                self._default_language = self.vocabulary.language_code(language)
            except InvalidRequest as error:
                raise ConfigError(f"engine_args.language: {error}") from None
        self._limits = setup.limits

        # A long file has several windows under way, and without a limit on its decoder calls it
        # would make a step as many times longer.
        batch_size = setup.stage.max_batch_size
        if self._model.device.type == "cpu":
            # A row is one encoder position in one layer. A step does at most the work of one layer
            # on a 30 s window, so that no other request waits for longer than that.
            self._encoder_rows_per_step = self._model.max_rows
            self._decoder_calls_per_step = 2 * batch_size
        else:
            self._encoder_rows_per_step = 8 * batch_size * self._model.max_rows
            self._decoder_calls_per_step = 8 * batch_size
        self._transcript_cache: LRUCache[bytes, CachedTranscript] = LRUCache(CACHED_TRANSCRIPTS)
        self.requests: dict[str, ASRRequest] = {}

    def add_request(self, job: Job, payload: Payload) -> None:
        language_code = self.vocabulary.language_code
        candidates = tuple(
            language_code(name, "languages") for name in payload.get("languages", ())
        )
        given_language = payload.get("language") or self._default_language or "auto"
        language = None
        if not candidates and given_language.lower() != "auto":
            language = language_code(given_language)
        likely_language = None
        if payload.get("likely_language"):
            likely_language = language_code(payload["likely_language"], "likely_language")

        transcriber = WhisperTranscriber(
            model=self._model,
            vocabulary=self.vocabulary,
            short_windows=self._short_windows,
            language=language,
            candidate_languages=candidates,
            prompt=payload.get("prompt"),
            temperature=payload.get("temperature", 0.0),
            seed=job.request.seed,
            translate="translate" in payload,
            word_times="words" in payload,
        )
        self.requests[job.request.id] = ASRRequest(
            job, payload, transcriber, likely_language, self._transcript_cache, self._limits
        )

    def select(self, ids: list[str], threads: int) -> list[str]:
        """An urgent request shares its step only with other urgent ones."""
        use_threads(threads)
        if self.requests[ids[0]].urgent:
            return [id for id in ids if self.requests[id].urgent]
        return ids

    def step(self, ids: list[str]) -> Output:
        """Run the model for the requests that wait for it, and resume those that can go on.

        A request with no calls has work of its own instead, such as decoding its file.
        """
        preparing = [id for id in ids if not self.requests[id].calls]
        waiting = [id for id in ids if self.requests[id].calls]
        self._run_model([self.requests[id] for id in waiting])
        served = [id for id in waiting if all(call.done for call in self.requests[id].calls)]

        output = Output()
        deadline = time.monotonic() + MAX_PREPARATION_SECONDS
        for id in preparing:
            self._advance(id, output)
            if time.monotonic() > deadline:
                break
        for id in served:
            self._advance(id, output)
        return output

    def _run_model(self, requests: list[ASRRequest]) -> None:
        """Earlier kinds of work go first, so that requests catch up and then decode together."""
        searches = []
        windows = []
        decoder_calls: list[DecoderCall] = []
        for request in requests:
            pending = [call for call in request.calls if not call.done]
            searches += [call for call in pending if isinstance(call, VoiceSearch)]
            windows += [call for call in pending if isinstance(call, AudioWindow)]
            if len(decoder_calls) < self._decoder_calls_per_step:
                decoder_calls += [call for call in pending if isinstance(call, DecoderCall)]
        if searches:
            self._find_voices(searches)
        elif windows:
            self._encode(windows)
        elif decoder_calls:
            for call, logits in zip(decoder_calls, self._model.decode(decoder_calls), strict=True):
                call.logits = logits

    def _find_voices(self, searches: list[VoiceSearch]) -> None:
        """Each thread takes one window, so that the step stays short."""
        threads = min(torch.get_num_threads(), len(searches))
        parallel_for_each(VoiceSearch.run, searches[:threads], threads)

    def _encode(self, windows: list[AudioWindow]) -> None:
        """Takes windows through encoder layers until they are done or the step's rows are spent."""
        rows_left = self._encoder_rows_per_step
        while windows:
            batch = []
            for window in windows:
                if window.next_layer == windows[0].next_layer and window.num_rows <= rows_left:
                    batch.append(window)
                    rows_left -= window.num_rows
            if not batch:
                return
            self._model.encode(batch)
            windows = [window for window in windows if not window.done]

    def _advance(self, id: str, output: Output) -> None:
        try:
            chunk = self.requests[id].advance()
        except InvalidRequest as error:
            output.failed[id] = error
            return
        if chunk is None:
            return
        output.emit(id, **chunk.payload)
        output.marks[id] = chunk.mark
        if chunk.last:
            output.finished[id] = "stop"


def _load(stage: Stage, model: str) -> tuple[WhisperBackend, WhisperVocabulary, str]:
    """Returns the model, its vocabulary and the name of its dtype."""
    placement = Placement.of(stage, float16_is_safe=True)
    if len(placement.devices) > 1:
        raise ConfigError("whisper runs on one device; for more, use replicas")
    on_cpu = placement.devices[0].type == "cpu"
    if stage.dtype == "int8" and not on_cpu:
        raise ConfigError("dtype int8 runs only with devices: cpu")

    folder = checkpoint_folder(model)
    with hub.reading(folder):
        config = transformers.AutoConfig.from_pretrained(folder)
        _check_is_whisper(model, folder, config)
        in_int8 = False
        if on_cpu and stage.dtype in ("auto", "int8"):
            placement = Placement(placement.devices, torch.float32)
            in_int8 = _fits_int8(model, config, stage.dtype)
        weights = placement.load(transformers.WhisperForConditionalGeneration, folder)
        mel_filters = transformers.WhisperFeatureExtractor(config.num_mel_bins).mel_filters
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        vocabulary = WhisperVocabulary(tokenizer, weights.generation_config, LANGUAGES)
    if in_int8:
        return Int8Whisper(weights, mel_filters, Path(folder)), vocabulary, "int8"
    return TorchWhisper(weights, mel_filters), vocabulary, placement.dtype_name


def _check_is_whisper(model: str, folder: str, config: "WhisperConfig") -> None:
    """Refuses a checkpoint that departs from Whisper in a way that neither backend follows."""
    if config.model_type != "whisper":
        raise ConfigError(f"{model} is a {config.model_type} model, not a Whisper")
    if not getattr(config, "is_causal", True):
        raise ConfigError(f"{model} has is_causal: false, and Whisper's decoder must be causal")
    if config.max_source_positions < 30 * FRAMES_PER_SECOND:
        seconds = config.max_source_positions / FRAMES_PER_SECOND
        raise ConfigError(f"{model} takes windows of {seconds:g} s, and this engine needs 30 s")
    preprocessor = read_json(folder, "preprocessor_config.json")
    for key, value in {"sampling_rate": RATE, "n_fft": N_FFT, "hop_length": HOP_LENGTH}.items():
        if preprocessor.get(key, value) != value:
            raise ConfigError(f"{model} has the {key} {preprocessor[key]}, not Whisper's {value}")


def _fits_int8(model: str, config: "WhisperConfig", dtype: str) -> bool:
    try:
        read_sizes(config)
    except UnsupportedModel as reason:
        if dtype == "int8":
            raise ConfigError(f"{model} cannot run in int8: {reason}") from None
        log.info("%s runs in torch and not in int8: %s", model, reason)
        return False
    return True
