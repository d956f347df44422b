"""Runs a language model on OpenVINO GenAI, in its own environment.

Each line of stdin is a JSON list of chat requests, which are answered at once. Each line of stdout
has the seconds that took, and every request's usage.
"""

import json
import sys
import time

import openvino_genai as genai

KV_CACHE_GB = 1
MAX_BATCH_TOKENS = 2048


def generation_config(body: dict, eos_token_id: int) -> genai.GenerationConfig:
    config = genai.GenerationConfig()
    config.set_eos_token_id(eos_token_id)
    config.max_new_tokens = body["max_tokens"]
    config.do_sample = True
    config.temperature = body["temperature"]
    config.top_p = body["top_p"]
    config.top_k = body["top_k"]
    config.rng_seed = body["seed"]
    return config


def main() -> None:
    folder, kind, precision = sys.argv[1:]
    properties = {}
    if precision != "auto":
        properties["INFERENCE_PRECISION_HINT"] = precision
    if kind == "batching":
        scheduler = genai.SchedulerConfig()
        scheduler.cache_size = KV_CACHE_GB
        scheduler.max_num_batched_tokens = MAX_BATCH_TOKENS
        pipeline = genai.ContinuousBatchingPipeline(folder, scheduler, "CPU", properties)
    else:
        pipeline = genai.LLMPipeline(folder, "CPU", ATTENTION_BACKEND="SDPA", **properties)
    tokenizer = pipeline.get_tokenizer()

    for line in sys.stdin:
        bodies = json.loads(line)
        began = time.perf_counter()
        texts = [tokenizer.apply_chat_template(body["messages"], True) for body in bodies]
        prompts = [tokenizer.encode(text, add_special_tokens=False).input_ids for text in texts]
        configs = [generation_config(body, tokenizer.get_eos_token_id()) for body in bodies]
        if kind == "batching":
            replies = [reply.m_generation_ids[0] for reply in pipeline.generate(prompts, configs)]
        else:
            replies = pipeline.generate(prompts[0], configs[0]).tokens
        seconds = time.perf_counter() - began
        usages = [
            {"prompt_tokens": prompt.get_size(), "completion_tokens": len(reply)}
            for prompt, reply in zip(prompts, replies, strict=True)
        ]
        print(json.dumps([seconds, usages]), flush=True)


if __name__ == "__main__":
    main()
