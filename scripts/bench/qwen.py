"""Time the Qwen3-Omni pipeline against transformers' generate(), on random weights.

The talker, its code predictor and the vocoder have the released model's sizes, except that the
talker has fewer experts to choose from, which changes its memory and not its work per token. The
thinker is small. The talker stops two frames after the text, so N tokens make about N frames.
"""

import argparse
import asyncio
import gc
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import transformers

from omni_serve import AsyncOmni
from omni_serve.types.request import SAMPLE_RATE
from scripts import tiny_qwen_omni
from scripts.bench.support.report import Report

MIXED = (4, 18, 8, 14, 6, 16, 10, 12)
"""The eight replies' lengths in tokens, at --scale 1."""
END = tiny_qwen_omni.ID["im_end"]


def random_model(
    experts: int,
    tiny: bool,
    device: str = "cpu",
    thinker_sizes: Mapping[str, object] | None = None,
    dtype: torch.dtype = torch.float32,
) -> Any:
    settings = tiny_qwen_omni.qwen3_settings()
    if not tiny:
        thinker = settings["thinker_config"]
        talker = settings["talker_config"]
        thinker["text_config"]["hidden_size"] = talker["thinker_hidden_size"] = 2048
        thinker["audio_config"]["output_dim"] = thinker["vision_config"]["out_hidden_size"] = 2048
        thinker["text_config"].update(thinker_sizes or {})
        shape = {"hidden_size": 1024, "num_attention_heads": 16, "head_dim": 128}
        talker["text_config"].update(
            shape,
            num_hidden_layers=20,
            num_key_value_heads=2,
            intermediate_size=2048,
            num_experts=experts,
            num_experts_per_tok=6,
            moe_intermediate_size=384,
            shared_expert_intermediate_size=768,
            vocab_size=3072,
        )
        talker["text_config"]["rope_parameters"]["mrope_section"] = [24, 20, 20]
        talker["code_predictor_config"].update(
            shape,
            num_hidden_layers=5,
            num_key_value_heads=8,
            intermediate_size=3072,
            vocab_size=2048,
            num_code_groups=16,
        )
        shift = 2048 - tiny_qwen_omni.CODES
        talker |= {key: id + shift for key, id in talker.items() if key.startswith("codec_")}
        talker["speaker_id"] = {name: id + shift for name, id in talker["speaker_id"].items()}
        talker["num_code_groups"] = 16
        settings["code2wav_config"] = {}  # transformers' defaults are the released sizes.
    model = tiny_qwen_omni.random_qwen3(settings, pad_weight=30, device=device, dtype=dtype)
    model.thinker.lm_head.weight.data[END] = 0  # Replies end where the benchmark says.
    return model


def prompts(folder: Path, count: int) -> list[list[int]]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    turn = "<|im_start|>user\nQuestion {}?<|im_end|>\n<|im_start|>assistant\n"
    return [tokenizer.encode(turn.format(index)) for index in range(count)]


def time_generate(folder: Path, args: argparse.Namespace, lengths: list[int]) -> dict[str, float]:
    model = transformers.Qwen3OmniMoeForConditionalGeneration.from_pretrained(
        folder, dtype=getattr(torch, args.dtype), device_map=args.device
    )
    every = torch.tensor(prompts(folder, len(lengths)), device=model.device)

    def generate(ids: torch.Tensor, counts: list[int]) -> float:
        """Seconds of audio."""

        def end_in_time(tokens: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            written = tokens.shape[1] - ids.shape[1] + 1
            scores[[row for row, count in enumerate(counts) if written >= count], END] = 1e4
            return scores

        _, wavs = model.generate(
            input_ids=ids,
            attention_mask=torch.ones_like(ids),
            thinker_do_sample=False,
            thinker_eos_token_id=END,
            thinker_pad_token_id=END,
            thinker_max_new_tokens=max(counts),
            thinker_logits_processor=transformers.LogitsProcessorList([end_in_time]),
            talker_max_new_tokens=max(counts) + 10,
            talker_pad_token_id=model.config.talker_config.codec_eos_token_id,
        )
        return sum(wav.numel() for wav in wavs) / SAMPLE_RATE

    generate(every[:1], [2])
    start = time.perf_counter()
    generate(every[:1], [args.tokens])
    figures = {"first_audio": time.perf_counter() - start}
    start = time.perf_counter()
    seconds = sum(generate(ids[None], [count]) for ids, count in zip(every, lengths, strict=True))
    figures["sequential"] = seconds / (time.perf_counter() - start)
    start = time.perf_counter()
    figures["batched"] = generate(every, lengths) / (time.perf_counter() - start)
    return figures


async def time_pipeline(
    folder: Path, args: argparse.Namespace, lengths: list[int]
) -> dict[str, float]:
    overrides: dict[str, Any] = {
        "thinker.sampling.temperature": 0.0,
        "talker.sampling.max_tokens": max(args.tokens, *lengths) + 10,
    }
    for stage in ("thinker", "talker", "vocoder"):
        overrides |= {f"{stage}.dtype": args.dtype, f"{stage}.devices": args.device}
    every = [{"prompt_token_ids": ids} for ids in prompts(folder, len(lengths))]
    async with AsyncOmni("qwen3-omni", str(folder), overrides) as omni:

        async def whole(prompt: dict[str, Any], count: int) -> float:
            sampling = {"max_tokens": count}
            async with omni.stream(prompt, sampling=sampling, priority="batch", seed=0) as stream:
                audio = (await stream.result()).audio
            assert audio is not None
            return len(audio) / SAMPLE_RATE

        await whole(every[0], 2)
        start = time.perf_counter()
        seconds = sum(await asyncio.gather(*map(whole, every, lengths)))
        figures = {"together": seconds / (time.perf_counter() - start)}
        start = time.perf_counter()
        async with omni.stream(every[0], sampling={"max_tokens": args.tokens}, seed=0) as stream:
            async for delta in stream:
                if delta.audio is not None:
                    figures["first_audio"] = time.perf_counter() - start
                    break
    return figures


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--experts", type=int, default=32, help="the released talker has 128")
    parser.add_argument("--tokens", type=int, default=100, help="of the reply timed to first audio")
    parser.add_argument("--scale", type=int, default=1, help="multiplies the 8 replies' lengths")
    parser.add_argument("--device", default="cpu", help="cpu, or a GPU such as cuda:0")
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16"])
    parser.add_argument("--tiny", action="store_true", help="tiny sizes, to try the script")


def run(args: argparse.Namespace, report: Report) -> None:
    transformers.logging.set_verbosity_error()
    lengths = [count * args.scale for count in MIXED]
    with tempfile.TemporaryDirectory() as name:
        tiny_qwen_omni.write_qwen3(Path(name), random_model(args.experts, args.tiny), "2GB")
        theirs = time_generate(Path(name), args, lengths)
        gc.collect()
        torch.cuda.empty_cache()
        ours = asyncio.run(time_pipeline(Path(name), args, lengths))

    first = ours["first_audio"]
    rate = ours["together"]
    report.table("", "generate()", "omni-serve", "Times better")
    title = f"First audio of a {args.tokens}-token reply, s"
    slow = theirs["first_audio"]
    report.row(title, f"{slow:.2f}", f"{first:.2f}", f"{slow / first:.1f}", ours=first, peer=slow)
    for way in ("sequential", "batched"):
        title = f"8 requests, s of audio per s; generate() {way}"
        slow = theirs[way]
        report.row(title, f"{slow:.3f}", f"{rate:.3f}", f"{rate / slow:.2f}", ours=rate, peer=slow)
