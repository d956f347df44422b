"""What the trials share: their checks and figures, and pipelines on the device."""

import argparse
import asyncio
import gc
import os
import sys
import tempfile
import traceback
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import IO, Any

import torch

from omni_serve import AsyncOmni
from omni_serve.config.schema import Pipeline
from omni_serve.loading.cgroups import usable_memory
from omni_serve.pipeline.loader import load_pipeline
from omni_serve.pipeline.plugins import load_engine
from scripts.bench.support.report import Report

PATIENCE_SECONDS = 180
"""How long a pipeline on random weights may take to start, or a check to finish."""


class Trial:
    """One model's checks and figures. `folder` is temporary, for its checkpoints."""

    def __init__(self, name: str, folder: Path, args: argparse.Namespace, report: Report) -> None:
        self.name = name
        self.folder = folder
        self.args = args
        self.device: str = args.device
        self.tiny: bool = args.tiny
        self.on_gpu = self.device != "cpu"
        self.failed = False
        self.figures: list[tuple[str, str, str]] = []
        self._report = report

    def check(self, title: str, passed: bool, found: str = "") -> None:
        self.failed |= not passed
        self._report.row(title, "passed" if passed else "FAILED", found)

    def check_agreement(self, title: str, num_alike: int, num_replies: int) -> None:
        # A GPU sums in an order that depends on the batch, which now and then decides a near tie.
        passed = num_alike >= num_replies - self.on_gpu
        self.check(title, passed, f"{num_alike} of {num_replies} replies")

    def figure(self, title: str, value: str, target: str = "", met: bool = False) -> None:
        if target and self.on_gpu and not self.tiny:
            target += ": met" if met else ": MISSED"
        self.figures.append((title, value, target))

    def lacks(self, package: str, title: str) -> bool:
        """Whether a package is missing. If so, the check that needs it is listed as not run."""
        if find_spec(package):
            return False
        self._report.row(title, "not run", f"it needs the package {package.replace('_', '-')}")
        return True

    @contextmanager
    def attempt(self, title: str) -> Iterator[None]:
        """An error in the block fails the check of this title, and the trial goes on after it."""
        try:
            yield
        except Exception as error:
            traceback.print_exc()
            self.check(title, False, " ".join(repr(error).split())[:400])

    def free_memory(self) -> None:
        """Give back to the device what this process's own models took, for the stages."""
        gc.collect()
        torch.cuda.empty_cache()

    def cache_share(self, num_bytes: int) -> float:
        """The `cache_share` that gives a KV cache of this size."""
        if self.on_gpu:
            return num_bytes / torch.cuda.mem_get_info(self.device)[1]
        return num_bytes / usable_memory()

    @asynccontextmanager
    async def pipeline(
        self,
        config: str | Path,
        model: str | Path | None,
        settings: Mapping[str, object],
        *,
        exact: bool = False,
        start_seconds: float | None = PATIENCE_SECONDS,
    ) -> AsyncIterator[AsyncOmni]:
        """Run a pipeline on the device, as it ships but for `settings`.

        With `exact` it runs in float32 and is not warmed up. Otherwise its dtypes are checked.
        """
        if model is not None:
            model = str(model)
        on_device = _stages_for_gpus(load_pipeline(config, model=model))
        overrides = dict(settings)
        for stage in on_device:
            overrides[f"{stage}.devices"] = self.device
            if exact:
                # TF32 would round float32's products to three digits.
                overrides[f"{stage}.dtype"] = "float32"
                overrides[f"{stage}.env.NVIDIA_TF32_OVERRIDE"] = "0"
        self.free_memory()
        omni = AsyncOmni(config, model, overrides)
        with _stages_log() as log:
            try:
                async with asyncio.timeout(start_seconds):
                    await omni.start(warm_up=not exact)
                if not exact:
                    self._check_placement(omni, on_device)
                yield omni
            finally:
                await omni.close()
            log.seek(0)
            said = log.read()
        if self.on_gpu:
            dtype = "float32" if exact else "the default dtype"
            self.check(f"No graph fails to be captured in {dtype}", "eagerly" not in said)

    def _check_placement(self, omni: AsyncOmni, stages: list[str]) -> None:
        placed = {name: replica for name, replica in replicas(omni).items() if name in stages}
        found = [f"{name}: {one['dtype']} on {one['device']}" for name, one in placed.items()]
        kind = torch.device(self.device).type
        passed = all(one["dtype"] and one["device"].startswith(kind) for one in placed.values())
        self.check("The shipped settings start on the device", passed, ", ".join(found))


def replicas(omni: AsyncOmni) -> dict[str, dict[str, Any]]:
    """Each stage's entry in `/health`."""
    return {stage["name"]: stage["replicas"][0] for stage in omni.health()["stages"]}


def _stages_for_gpus(pipeline: Pipeline) -> list[str]:
    names = []
    for name, stage in pipeline.stages.items():
        engine = load_engine(stage.engine)
        if "devices" in engine.settings and engine.device != "cpu":
            names.append(name)
    return names


@contextmanager
def _stages_log() -> Iterator[IO[str]]:
    """A file that stands in for stderr, which the stages inherit. It is shown at the end."""
    with tempfile.TemporaryFile("a+") as log:
        stderr = os.dup(2)
        os.dup2(log.fileno(), 2)
        try:
            yield log
        finally:
            os.dup2(stderr, 2)
            os.close(stderr)
            log.seek(0)
            sys.stderr.write(log.read())
