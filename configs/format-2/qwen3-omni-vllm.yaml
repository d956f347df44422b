# Frozen: the migration checks fingerprints of format 2 against these values.
extends: qwen3-omni
stages:
  thinker:
    engine: vllm.qwen3-omni
    devices: '0'
    max_batch_size: 64
    max_batch_tokens: 8192
    engine_args:
      gpu_memory_utilization: 0.92
      max_model_len: 32768
      compilation_config: {mode: 0, cudagraph_mode: FULL_DECODE_ONLY}
      verbatim_part_tokens: 300
  talker: {devices: '1', max_batch_size: 64}
  vocoder: {devices: '1', max_batch_size: 64}
