# Frozen: the migration checks fingerprints of format 2 against these values.
extends: default
stages:
  thinker:
    engine: vllm
    max_batch_size: 64
    engine_args: {gpu_memory_utilization: 0.9}
