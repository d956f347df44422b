# The default pipeline with vLLM as its thinker: any model that vLLM serves speaks with Piper voices.
# Choose one with --model. It has not yet run on a GPU. docs/vllm.md has the settings for a CPU.

extends: default

stages:
  thinker:
    engine: vllm
    max_batch_size: 64          # vLLM's max_num_seqs
    # python: /opt/vllm/bin/python    # if vLLM has an environment of its own
    engine_args:                # these go to vLLM
      gpu_memory_utilization: 0.9
