"""Throughput of a text-only pipeline on the `vllm` engine, against a bare AsyncLLM.

Run it with an interpreter that has vLLM and omni-serve:

    .venv-vllm/bin/python scripts/bench vllm

Both get the same arguments and prompts, and stream greedy text. They take turns, so that a busy
moment on the machine costs both. It exits with 1 if the pipeline keeps less than 95%.
"""

import argparse
import asyncio
import os
import statistics
import time
import uuid
from collections.abc import Awaitable, Callable
from typing import Any

from omni_serve import AsyncOmni
from omni_serve.loading.checkpoint import checkpoint_folder
from scripts.bench.support.report import Report

TARGET = 0.95
Ask = Callable[[list[int]], Awaitable[list[int]]]


async def tokens_per_second(ask: Ask, prompts: list[list[int]]) -> float:
    started = time.perf_counter()
    replies = await asyncio.gather(*map(ask, prompts))
    return sum(map(len, replies)) / (time.perf_counter() - started)


async def compare(args: argparse.Namespace, report: Report) -> float:
    from vllm import AsyncEngineArgs, SamplingParams
    from vllm.platforms import current_platform
    from vllm.sampling_params import RequestOutputKind
    from vllm.v1.engine.async_llm import AsyncLLM

    model = checkpoint_folder(args.model)
    shared: dict[str, Any] = {"max_model_len": 1024, "enable_prefix_caching": False}
    if current_platform.is_cpu():
        dtype, shared = (
            "float32",
            shared | {"enforce_eager": True, "kv_cache_memory_bytes": 1 << 29},
        )
    else:
        dtype, shared = "auto", shared | {"gpu_memory_utilization": 0.4}
    overrides = {
        **dict.fromkeys(("talker", "vocoder", "voice", "voices")),
        "thinker.engine": "vllm",
        "thinker.dtype": dtype,
        "thinker.max_batch_size": args.requests,
        "thinker.engine_args": shared,
        "thinker.sampling": {"temperature": 0.0, "top_p": 1.0, "max_tokens": args.tokens},
    }
    # The pipeline starts first, or its stage would inherit what vLLM puts in our environment.
    async with AsyncOmni("default", model, overrides) as omni:
        llm = AsyncLLM.from_engine_args(
            AsyncEngineArgs(
                model, dtype=dtype, max_num_seqs=args.requests, disable_log_stats=True, **shared
            )
        )

        async def bare(prompt: list[int]) -> list[int]:
            params = SamplingParams(
                temperature=0, max_tokens=args.tokens, output_kind=RequestOutputKind.DELTA
            )
            request = {"type": "token", "prompt_token_ids": prompt}
            outputs = llm.generate(request, params, uuid.uuid4().hex)
            return [token async for output in outputs for token in output.outputs[0].token_ids]

        async def staged(prompt: list[int]) -> list[int]:
            async with omni.stream({"prompt_token_ids": prompt}) as stream:
                return [token async for delta in stream for token in delta.token_ids]

        try:
            encode = llm.get_tokenizer().encode
            prompts = [encode(f"Chapter {n}. Once upon a time there") for n in range(args.requests)]
            return await take_turns(bare, staged, prompts, args.rounds, report)
        finally:
            llm.shutdown()


async def take_turns(
    bare: Ask, staged: Ask, prompts: list[list[int]], rounds: int, report: Report
) -> float:
    """The median, over the rounds, of the share of the throughput that the pipeline keeps."""
    for ask in (bare, staged):
        await tokens_per_second(ask, prompts)  # warms up
    shares = []
    report.table("Round", "AsyncLLM, tokens/s", "Pipeline, tokens/s", "Kept")
    for number in range(rounds):
        order = (staged, bare) if number % 2 else (bare, staged)
        rates = {ask: await tokens_per_second(ask, prompts) for ask in order}
        shares.append(rates[staged] / rates[bare])
        cells = f"{rates[bare]:.1f}", f"{rates[staged]:.1f}", f"{shares[-1]:.1%}"
        report.row(number + 1, *cells, bare=rates[bare], pipeline=rates[staged])
    return statistics.median(shares)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--requests", type=int, default=16)
    parser.add_argument("--tokens", type=int, default=48)
    parser.add_argument("--rounds", type=int, default=5)


def run(args: argparse.Namespace, report: Report) -> int:
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    kept = asyncio.run(compare(args, report))
    report.note(f"The pipeline keeps {kept:.1%} (median); the target is {TARGET:.0%}.", kept=kept)
    return int(kept < TARGET)
