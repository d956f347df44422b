"""Runs a series of loads against one server."""

import itertools
import time
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass

import httpx

from omni_serve.bench import workload
from omni_serve.bench.clients import run_clients
from omni_serve.bench.summary import RunFigures, summarise
from omni_serve.bench.workload import RequestTemplate
from omni_serve.errors import OmniError


@dataclass(frozen=True)
class CrowdLoad:
    """A fixed number of clients, who arrive at random within some seconds."""

    size: int
    within: float
    kind = "crowd"

    def arrivals(self, seed: int) -> list[float]:
        return workload.crowd(self.size, self.within, seed)


@dataclass(frozen=True)
class PoissonLoad:
    """Clients who arrive at random for some seconds. `size` is their mean number a second."""

    size: float
    seconds: float
    kind = "rate"

    def arrivals(self, seed: int) -> list[float]:
        return workload.poisson(self.size, self.seconds, seed)


Load = CrowdLoad | PoissonLoad


async def warm_up(http: httpx.AsyncClient, template: RequestTemplate) -> None:
    """Sends one request that is not measured, and raises OmniError if it fails."""
    (client,) = await run_clients(http, template, [0], ["Say hello to warm up."], seed=0)
    if client.error is not None:
        raise OmniError(f"the warm-up request to {http.base_url} failed: {client.error}")


async def run_loads(
    http: httpx.AsyncClient,
    template: RequestTemplate,
    loads: Sequence[Load],
    seed: int,
    own_texts: Sequence[str] = (),
) -> AsyncIterator[tuple[Load, RunFigures]]:
    """Runs each load in turn, and yields it with its figures.

    `own_texts` replace the built-in texts. Each run goes on where the one before stopped in them.
    """
    own_cycle = itertools.cycle(own_texts)
    for run_seed, load in enumerate(loads, start=seed * 1000):
        arrivals = load.arrivals(run_seed)
        if own_texts:
            texts = list(itertools.islice(own_cycle, len(arrivals)))
        else:
            texts = workload.texts(template.route, len(arrivals), run_seed)
        cpu_before = time.process_time()
        figures = summarise(await run_clients(http, template, arrivals, texts, run_seed))
        figures[load.kind] = load.size
        figures["seed"] = run_seed
        figures["client_cpu_seconds"] = time.process_time() - cpu_before
        yield load, figures
