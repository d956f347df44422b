"""Loads Whisper, and in each step does one kind of model work for all requests that need it."""

import time

import numpy as np
from cachetools import LRUCache

from omni_serve.engines.base import Job, Output, Setup
from omni_serve.errors import ConfigError, InvalidRequest
from omni_serve.generation.loader import choose_runner
from omni_serve.kernels.convolution import parallel_for_each
from omni_serve.loading import hub
from omni_serve.models.whisper.checkpoint import WhisperCheckpoint
from omni_serve.models.whisper.decoding import WhisperVocabulary
from omni_serve.models.whisper.int8 import Int8Whisper
from omni_serve.models.whisper.model import AudioWindow, DecoderCall, WhisperBackend
from omni_serve.models.whisper.pauses import RATE
from omni_serve.models.whisper.request import ASRRequest, CachedTranscript
from omni_serve.models.whisper.transcriber import VoiceSearch, WhisperTranscriber
from omni_serve.payload import Payload
from omni_serve.vad.silero import Vad

MAX_PREPARATION_SECONDS = 0.02
"""After this long on decoding files and finding pauses, a step leaves the rest to the next step."""
CACHED_TRANSCRIPTS = 256


class WhisperBatcher:
    """The model and its open requests. Each `ASRRequest` yields calls, which are batched here."""

    def __init__(self, setup: Setup, model: str, language: str | None, short_windows: bool) -> None:
        checkpoint = WhisperCheckpoint.read(model)
        self._model = _load_backend(setup, checkpoint)
        with hub.reading(checkpoint.folder):
            self.vocabulary = WhisperVocabulary(checkpoint)
        self.device = self._model.device
        self.dtype = self._model.dtype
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
        if self.device == "cpu":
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
        self._model.use_threads(threads)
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
        threads = min(self._model.threads, len(searches))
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


def _load_backend(setup: Setup, checkpoint: WhisperCheckpoint) -> WhisperBackend:
    def load_int8() -> WhisperBackend:
        return Int8Whisper(checkpoint, setup.threads)

    def load_torch() -> WhisperBackend:
        from omni_serve.models.whisper.torch_model import TorchWhisper, place

        with hub.reading(checkpoint.folder):
            return TorchWhisper(checkpoint, place(setup.stage), setup.threads)

    return choose_runner(setup, load_int8=load_int8, load_torch=load_torch)
