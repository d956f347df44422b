"""`engine_args` that torch engines share. The front process reads them, so no torch is imported."""

from typing import Literal

from pydantic import Field

from omni_serve.config.schema import Section

GraphsSetting = Literal["auto", True, False]


class GraphArgs(Section):
    graphs: GraphsSetting = "auto"
    """Whether steps have fixed shapes, and on CUDA are replayed as graphs. auto: only on CUDA."""


class CacheArgs(Section):
    cache_share: float | None = Field(default=None, gt=0, lt=1)
    """The share of each device's memory that holds keys and values. None: see `pool_size`."""


class TalkerArgs(CacheArgs, GraphArgs):
    """The `engine_args` of a talker's torch runner."""
