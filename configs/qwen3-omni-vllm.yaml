# Qwen3-Omni on two GPUs of 80 GB: vLLM runs the thinker on one, the talker and vocoder share the other.
# NOT YET RUN ON GPUS. It is tested on a CPU with a tiny checkpoint. See docs/vllm.md.

extends: qwen3-omni

stages:
  thinker:
    engine: vllm.qwen3-omni
    devices: "0"                # "0,1" and so on split each layer over several GPUs
    max_batch_size: 64          # vLLM's max_num_seqs
    max_batch_tokens: 8192      # vLLM's max_num_batched_tokens
    engine_args:                # these go to vLLM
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
