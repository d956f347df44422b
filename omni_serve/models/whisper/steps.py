"""Loads Whisper, and in each step does one kind of work for all the requests that need it."""

import time
from collections.abc import Generator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
import transformers
from transformers.models.whisper.tokenization_whisper import LANGUAGES

from omni_serve.config.schema import Stage
from omni_serve.engines.base import Job, Setup
from omni_serve.errors import ConfigError, InvalidRequest
from omni_serve.generation.torch.placement import Placement, use_threads
from omni_serve.loading import hub
from omni_serve.loading.checkpoint import checkpoint_folder
from omni_serve.models.whisper.int8_network import Int8Network, fits
from omni_serve.models.whisper.listening import Chunk, Listening, Remembered
from omni_serve.models.whisper.network import Network, Window
from omni_serve.models.whisper.tokens import Vocabulary
from omni_serve.models.whisper.torch_network import TorchNetwork
from omni_serve.models.whisper.transcriber import Feed, Need, Transcriber
from omni_serve.payload import Payload
from omni_serve.vad.silero import RATE, Vad

OWN_WORK_SECONDS = 0.02
"""After so long on decoding files and finding their pauses, a step leaves the rest to the next."""


@dataclass
class _Task:
    live: bool
    param: str
    """What to blame if the audio is bad."""
    listening: Listening
    work: Generator[Any, Any, None]
    needs: list[Need] = field(default_factory=list)
    """Empty: it has work of its own to do, such as decoding its file."""

    @property
    def urgent(self) -> bool:
        return self.live and not self.listening.long


class Steps:
    def __init__(self, setup: Setup, model: str, language: str | None, short_windows: bool) -> None:
        use_threads(setup.threads)
        self._network, self._vocabulary = _load(setup.stage, model)
        self.languages = self._vocabulary.codes
        self.options = frozenset(
            {"likely_language", "words"} | ({"translate"} if self.languages[1:] else set())
        )
        Vad().feed(np.zeros(RATE))  # loads its model, or says now that it cannot
        if short_windows:
            self._network.remember_padding()
        try:
            self._language = language and self._vocabulary.language(language)
        except InvalidRequest as error:
            raise ConfigError(f"engine_args.language: {error}") from None
        self._transcriber = partial(Transcriber, self._network, self._vocabulary, short_windows)
        self._max_seconds = setup.limits.max_media_seconds
        # On a CPU, a step is worth one layer of one whole window: others wait no longer than that.
        on_cpu = self._network.device.type == "cpu"
        self._budget = self._network.rows * (1 if on_cpu else 8 * setup.stage.max_batch_size)
        # Long files have several readings each, and would make a step as many times longer.
        self._most_feeds = (2 if on_cpu else 8) * setup.stage.max_batch_size
        self._remembered: Remembered = {}
        self.tasks: dict[str, _Task] = {}

    def begin(self, job: Job, payload: Payload) -> None:
        code = self._vocabulary.language
        among = tuple(code(name, "languages") for name in payload.get("languages", ()))
        given = payload.get("language") or self._language or "auto"
        transcriber = self._transcriber(
            language=None if among or given.lower() == "auto" else code(given),
            among=among,
            prompt=payload.get("prompt"),
            temperature=payload.get("temperature", 0.0),
            seed=job.request.seed,
            translate="translate" in payload,
            words="words" in payload,
        )
        if likely := payload.get("likely_language"):
            likely = code(likely, "likely_language")
        listening = Listening(
            job, payload, transcriber, likely, self._remembered, self._max_seconds
        )
        param = "file" if "file" in payload else "messages"
        self.tasks[job.request.id] = _Task(job.request.live, param, listening, listening.run())

    def select(self, ids: list[str], threads: int) -> list[str]:
        """Someone who has just spoken shares a step only with others who have."""
        use_threads(threads)
        if self.tasks[ids[0]].urgent:
            return [id for id in ids if self.tasks[id].urgent]
        return ids

    def step(self, ids: list[str]) -> dict[str, Chunk | InvalidRequest]:
        """Encoding goes before decoding, so that requests catch up and then decode together."""
        tasks = {id: self.tasks[id] for id in ids}
        answers: dict[str, Any] = {id: None for id, task in tasks.items() if not task.needs}
        needs = [need for task in tasks.values() for need in task.needs]
        feeds: list[Feed] = []
        for task in tasks.values():
            if len(feeds) < self._most_feeds:
                feeds += [need for need in task.needs if isinstance(need, Feed)]
        logits: dict[Need, np.ndarray] = {}
        if windows := [need for need in needs if isinstance(need, Window) and not need.memories]:
            self._encode(windows)
        elif feeds:
            readings, tokens = [feed.reading for feed in feeds], [feed.tokens for feed in feeds]
            logits = dict(zip(feeds, self._network.decode(readings, tokens), strict=True))
        for id, task in tasks.items():
            met = (n.memories if isinstance(n, Window) else n in logits for n in task.needs)
            if task.needs and all(met):
                answers[id] = [logits.get(need) for need in task.needs]

        made: dict[str, Chunk | InvalidRequest] = {}
        deadline = time.monotonic() + OWN_WORK_SECONDS
        for index, (id, answer) in enumerate(answers.items()):
            task = tasks[id]
            if index and not task.needs and time.monotonic() > deadline:
                continue
            try:
                need = task.work.send(answer)
            except InvalidRequest as error:
                made[id] = InvalidRequest(str(error), task.param)
                continue
            if isinstance(need, Chunk):
                made[id], need = need, None
            task.needs = need or []
        return made

    def _encode(self, windows: list[Window]) -> None:
        left = self._budget
        while windows := [window for window in windows if not window.memories]:
            together = []
            for window in windows:
                if window.layer == windows[0].layer and len(window.x) <= left:
                    together.append(window)
                    left -= len(window.x)
            if not together:
                return
            self._network.encode(together)


def _load(stage: Stage, model: str) -> tuple[Network, Vocabulary]:
    devices = Placement.of(stage).devices
    if devices[1:]:
        raise ConfigError("whisper runs on one device; for more, use replicas")
    if stage.dtype == "int8" and devices[0].type != "cpu":
        raise ConfigError("dtype int8 runs only with devices: cpu")
    int8 = devices[0].type == "cpu" and stage.dtype in ("auto", "int8")
    placement = Placement(devices, torch.float32) if int8 else Placement.of(stage)
    folder = checkpoint_folder(model)
    with hub.reading(folder):
        kind = transformers.AutoConfig.from_pretrained(folder).model_type
        if kind != "whisper":
            raise ConfigError(f"{model} is a {kind} model, not a Whisper")
        weights = placement.load(transformers.WhisperForConditionalGeneration, folder)
        filters = transformers.WhisperFeatureExtractor(weights.config.num_mel_bins).mel_filters
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        vocabulary = Vocabulary(tokenizer, weights.generation_config, LANGUAGES)
    if stage.dtype == "int8" and not fits(weights.config):
        raise ConfigError(f"{model} cannot run in int8: its sizes are those of no released Whisper")
    network = Int8Network if int8 and fits(weights.config) else TorchNetwork
    return network(weights, filters), vocabulary
