"""`engine_args` that torch engines share. The front process reads them, so no torch is imported."""

from typing import Literal

from omni_serve.types.schema import Section

GraphsSetting = Literal["auto", True, False]


class GraphArgs(Section):
    graphs: GraphsSetting = "auto"
    """Whether steps have fixed shapes, and on CUDA are replayed as graphs. auto: only on CUDA."""
