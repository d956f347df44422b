# This pipeline runs Qwen3-Omni on two GPUs of 80 GB. vLLM runs the thinker on one, and the talker
# and the vocoder share the other. docs/models.md has the details.
# It has NOT YET RUN ON GPUS. It is tested on a CPU with a tiny checkpoint.

extends: qwen3-omni

stages:
  thinker:
    engine: vllm.qwen3-omni
    # With several GPUs, such as "0,1", each layer is split over them.
    devices: "0"
    # This is vLLM's max_num_seqs.
    max_batch_size: 64
    # This is vLLM's max_num_batched_tokens.
    max_batch_tokens: 8192
    # Arguments that omni-serve does not know are passed to vLLM.
    engine_args:
      gpu_memory_utilization: 0.92
      max_model_len: 32768
      # To speak an answer to media, the talker needs states from inside the thinker, which compiled
      # code does not show. Without this line vLLM compiles, and media get answers in text only.
      compilation_config: {mode: 0, cudagraph_mode: FULL_DECODE_ONLY}
      verbatim_part_tokens: 300

  talker:
    devices: "1"
    max_batch_size: 64

  vocoder:
    devices: "1"
    max_batch_size: 64
