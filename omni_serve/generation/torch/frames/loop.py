"""Makes one frame of each utterance in a batch: backbone, sampling and code predictor in one step.

The step keeps nothing on the device but keys and values. All else comes in as tensors, and only the
codes go back. So one graph serves any requests, and a step of padding changes nobody's state.
"""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from omni_serve.config.schema import Sampling, Stage
from omni_serve.errors import InvalidRequest
from omni_serve.generation.loop import share
from omni_serve.generation.runner import DEFAULT_BUDGET
from omni_serve.generation.sampling import override, uniform
from omni_serve.generation.torch.args import TalkerArgs
from omni_serve.generation.torch.attention import packed
from omni_serve.generation.torch.frames.model import FrameModel
from omni_serve.generation.torch.frames.utterance import Utterance
from omni_serve.generation.torch.graphs import Graphs, bucket, buckets
from omni_serve.generation.torch.kv_cache import (
    GPU_GATHER_BYTES,
    Gathered,
    KVCachePool,
    examples_of,
    pool_size,
)
from omni_serve.generation.torch.placement import on_device
from omni_serve.generation.torch.sampling import NOT_FINITE, Choice, Choices, not_finite
from omni_serve.types.request import Request

log = logging.getLogger("omni_serve")

_SHORTEST, _LONGEST = 256, 8192
"""The range of the buckets of length. A longer utterance goes on eagerly."""


@dataclass
class _Take:
    """An utterance in the loop."""

    sampling: Sampling
    key: tuple[int, ...]
    positions: np.ndarray
    start: int
    """How many positions the prompt takes."""
    seen: np.ndarray
    codes: np.ndarray
    """The last frame."""
    unfed: torch.Tensor
    """What remains to be read before `opening`."""
    opening: np.ndarray | None
    """The input that gives the next frame, where that is not made from `codes`."""
    frames: int = 0

    @property
    def length(self) -> int:
        """How many positions have been fed once the next frame is made."""
        return self.start + self.frames

    def position_ids(self, first: int, count: int) -> np.ndarray:
        """`[count, axes]`. After the known positions, it counts on from the last."""
        wanted = np.arange(first, first + count)
        known = np.minimum(wanted, self.positions.shape[1] - 1)
        return (self.positions[:, known] + (wanted - known)).T.astype(np.float32)


class FrameLoop:
    @torch.inference_mode()
    def __init__(self, model: FrameModel, stage: Stage, args: TalkerArgs) -> None:
        self.model, self._stage = model, stage
        self.budget = stage.max_batch_tokens or DEFAULT_BUDGET
        self._takes: dict[str, _Take] = {}
        self._banned = np.arange(model.vocab_size) >= model.codes
        self._banned_early = self._banned.copy()
        self._banned[list(model.eos_ids)], self._banned_early[list(model.eos_ids)] = False, True

        positions = torch.zeros(1, model.axes or 1, device=model.device)
        examples = examples_of(lambda: model.states(self._blank(), positions))
        self.pool = KVCachePool(
            examples, pool_size(examples, args.cache_share, stage.max_batch_size)
        )
        gathers = GPU_GATHER_BYTES // self.pool.layer_bytes
        self._longest = max(_SHORTEST, min(_LONGEST, gathers, model.context_length))

        graphs = args.graphs
        if graphs and "," in stage.devices:
            log.warning("a CUDA graph cannot span the talker's devices, so its steps run eagerly")
            graphs = False
        self.graphs = Graphs(model.device, graphs)
        if self.graphs.capturing:
            self._capture()

    def _blank(self, count: int = 1) -> torch.Tensor:
        return torch.zeros(
            count, self.model.width, dtype=self.model.dtype, device=self.model.device
        )

    def _capture(self) -> None:
        """Every bucket now, so that no listener waits for a capture."""
        idle = self._take(self._stage.sampling, (0,), self._blank())
        for rows in reversed(buckets(self._stage.max_batch_size)):
            for length in reversed(buckets(self._longest, _SHORTEST)):
                if self.graphs.capturing:
                    runs = torch.from_numpy(self.pool.advance_together([], rows))
                    self.graphs.run(self._fixed, runs, length, *self._rows([idle], [None], rows))

    def _take(
        self,
        sampling: Sampling,
        key: tuple[int, ...],
        inputs: torch.Tensor,
        positions: np.ndarray | None = None,
    ) -> _Take:
        model = self.model
        if positions is None:
            positions = np.zeros((model.axes or 1, 1))
        seen = np.zeros(model.vocab_size, bool)
        seen[list(model.seen_ids)] = True
        codes, opening = np.zeros(len(model.tables), np.int64), inputs[-1].float().cpu().numpy()
        return _Take(sampling, key, positions, len(inputs), seen, codes, inputs[:-1], opening)

    @torch.inference_mode()
    def open(
        self, request: Request, utterance: Utterance, sent: Sequence[Sequence[int]] = ()
    ) -> int:
        """Returns the most tokens that it may sample. `sent` is an earlier attempt's frames."""
        model, sampling = self.model, utterance.sampling or self._stage.sampling
        sampling = override(sampling, request.talker_sampling)
        prompt = model.prompt(utterance)
        inputs, start = prompt.inputs.to(model.device), len(prompt.inputs)
        if start >= model.context_length:
            raise InvalidRequest(
                f"the talker's prompt has {start} positions, and its maximum context length is "
                f"{model.context_length}",
                "messages",
            )
        if sent:
            texts = np.array([utterance.next_text() for _ in sent], model.blank_text.dtype)
            said = (torch.tensor(values, device=model.device) for values in (sent, texts))
            inputs = torch.cat([inputs, model.follow(*said)])
        take = self._take(sampling, (request.seed, utterance.number), inputs, prompt.positions)
        take.start, take.frames = start, len(sent)
        take.seen[[codes[0] for codes in sent]] = True
        limit = min(sampling.max_tokens, model.context_length - start)
        self._takes[request.id] = take
        self.pool.open(request.id, start + limit, request.live)
        return limit

    def reserve(self, id: str) -> bool:
        """Whether there is room for its next frame. Only then may it be stepped."""
        take = self._takes[id]
        if not (room := self.pool.reserve(id, take.length)):
            take.unfed = take.unfed.cpu()  # Any number may wait.
        return room

    def prefilling(self, id: str) -> bool:
        """If so, its next step takes no text."""
        return self._takes[id].opening is not None

    def drop(self, id: str) -> None:
        self._takes.pop(id, None)
        self.pool.drop(id)

    @torch.inference_mode()
    def step(self, texts: Mapping[str, Any]) -> dict[str, np.ndarray | Exception]:
        """From each request's next item of text, its next frame. One in mid-prompt has none."""
        takes = {id: self._takes[id] for id in texts}
        counts = share([len(take.unfed) + 1 for take in takes.values()], self.budget)
        pieces: dict[str, int] = {}
        fixed: list[str] = []
        eager: list[str] = []
        for (id, take), count in zip(takes.items(), counts, strict=True):
            if count > len(take.unfed):
                fits = take.length <= self._longest and self.pool.is_within(id, self._longest)
                (fixed if fits and self.graphs.fixed else eager).append(id)
            if len(take.unfed):
                pieces[id] = min(count, len(take.unfed))
        eager.sort(key=self.pool.is_within)
        made = []
        if pieces or eager:
            made.append((eager, self._eager(pieces, eager, texts)))
        if fixed:
            rows = bucket(len(fixed), max(len(fixed), self._stage.max_batch_size))
            length = bucket(max(takes[id].length for id in fixed), self._longest, _SHORTEST)
            runs = torch.from_numpy(self.pool.advance_together(fixed, rows))
            inputs = self._rows([takes[id] for id in fixed], [texts[id] for id in fixed], rows)
            made.append((fixed, self.graphs.run(self._fixed, runs, length, *inputs)))
        results: dict[str, np.ndarray | Exception] = {}
        for ids, frames in made:
            for id, codes in zip(ids, frames.cpu().numpy().copy() if ids else (), strict=False):
                take = takes[id]
                take.codes, take.opening, take.frames = codes, None, take.frames + 1
                take.seen[codes[0]] = True
                results[id] = not_finite() if codes[0] == NOT_FINITE else codes
        return results

    def _rows(self, takes: Sequence[_Take], texts: Sequence[Any], rows: int) -> list[Any]:
        """The step's inputs, on the host. Rows beyond the takes are padding."""
        model, predictor = self.model, self.model.predictor
        positions = np.zeros((rows, model.axes or 1), np.float32)
        opens, greedy = np.zeros(rows, bool), np.ones(rows, bool)
        opening = np.zeros((rows, model.width), np.float32)
        codes = np.zeros((rows, len(model.tables)), np.int64)
        text = np.repeat(model.blank_text[None], rows, 0)
        noise, choices = None, []
        for row, (take, item) in enumerate(zip(takes, texts, strict=True)):
            positions[row] = take.position_ids(take.length - 1, 1)
            if take.opening is None:
                codes[row], text[row] = take.codes, item
            else:
                opens[row], opening[row] = True, take.opening
            if predictor and take.sampling.temperature:
                if noise is None:
                    noise = np.full((rows, *predictor.noise_shape), 0.5, np.float32)
                noise[row] = uniform((*take.key, take.frames + 1, 1), predictor.noise_shape)
                greedy[row] = False
            banned = self._banned_early if take.frames < model.min_frames else self._banned
            choices.append(Choice(take.sampling, (*take.key, take.length), take.seen, banned))
        return [
            *map(torch.from_numpy, (positions, opens, opening, codes, text, greedy)),
            None if noise is None else torch.from_numpy(noise),
            *Choices.of(choices, rows),
        ]

    def _inputs(
        self, opens: torch.Tensor, opening: torch.Tensor, codes: torch.Tensor, text: torch.Tensor
    ) -> torch.Tensor:
        model = self.model
        return torch.where(opens[:, None], opening.to(model.dtype), model.follow(codes, text))

    def _fixed(
        self, runs: torch.Tensor, length: int, positions: torch.Tensor, *rows: Any
    ) -> torch.Tensor:
        """The step that a graph holds. Its shapes depend on the count of rows and on `length`."""
        model = self.model
        with packed([], [], Gathered(self.pool.layers, runs, length)), model.experts_on_device():
            states = model.states(self._inputs(*rows[:4]), positions)
        return model.frames(states, *rows[4:])

    def _eager(self, pieces: Mapping[str, int], ids: list[str], texts: Mapping[str, Any]) -> Any:
        """The same step without padding, in one pass with these pieces of prompts."""
        model, inputs, positions = self.model, [], []
        for id, count in pieces.items():
            take = self._takes[id]
            first = take.length - 1 - len(take.unfed)
            positions.append(torch.from_numpy(take.position_ids(first, count)).to(model.device))
            inputs.append(take.unfed[:count].to(model.device))
            take.unfed = take.unfed[count:] if count < len(take.unfed) else self._blank(0)
        if ids:
            given = self._rows([self._takes[id] for id in ids], [texts[id] for id in ids], len(ids))
            own, *rows = on_device(given, model.device)
            positions.append(own)
            inputs.append(self._inputs(*rows[:4]))
        with self.pool.pack([*pieces, *ids], [*pieces.values(), *[1] * len(ids)]):
            states = model.states(torch.cat(inputs), torch.cat(positions))
        return model.frames(states[-len(ids) :], *rows[4:]) if ids else None
