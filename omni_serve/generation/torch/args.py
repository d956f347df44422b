"""`engine_args` that torch engines share. The front process reads them, so no torch is imported."""

from typing import Literal

from pydantic import Field

from omni_serve.config.schema import Section

GraphsSetting = Literal["auto", True, False]


class GraphArgs(Section):
    graphs: GraphsSetting = Field(
        default="auto",
        description="With `true`, steps are padded to a few fixed sizes. On CUDA each size is "
        "captured as a graph at the start, and if that fails the stage logs why and runs eagerly. "
        "`auto` is `true` on CUDA and `false` elsewhere. The sizes double from 1 request, from 16 "
        "positions of prompts, and from a length of 256. A stage runs eagerly in any case for a "
        "prompt's media, beyond a length of 8,192 or 16 MiB a layer, and on several devices. In a "
        "graph, experts are slower in large batches and read at most 32 positions of prompts, "
        "except in bfloat16 on compute capability 9 and 10.",
    )


class CacheArgs(Section):
    cache_share: float | None = Field(
        default=None,
        gt=0,
        lt=1,
        description="The share of all of each device's memory that the KV cache takes. If so much "
        "is not free, the stage does not start. If it is unset, the caches on a GPU share what all "
        "the stages leave free, less a tenth of the GPU or 2 GiB, up to 4,096 positions for each "
        "of `limits.max_requests`; a CPU gives a quarter, which is committed only as it is "
        "written. Requests wait while the cache is full. It has no effect in int8, or on a model "
        "that runs one request at a time.",
    )


class PrefixCacheArgs(Section):
    prefix_cache_gib: float | None = Field(
        default=None,
        ge=0,
        description="The most memory, in GiB, in which each replica keeps the keys and values of "
        "earlier prompts and replies, so that a conversation's history is not read again. It is "
        "the host's memory, also with a GPU, and is taken only as it fills. 0 turns the cache off. "
        "If it is unset, the replicas share an eighth of the machine's or the container's memory, "
        "but at most half of what is free. In 16 bits it is off unless set, since a hit there can "
        "change a seed's reply. It has no effect on vLLM, or on a model that runs one request at "
        "a time.",
    )


class TalkerArgs(CacheArgs, GraphArgs):
    """The `engine_args` of a talker's torch runner."""
