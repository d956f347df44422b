# This is the default pipeline with vLLM as its thinker, so any model that vLLM serves can speak.
# Choose the model with --model. The pipeline has not yet run on a GPU, and docs/vllm.md has the
# settings for a CPU.

extends: default

stages:
  thinker:
    engine: vllm
    # This is vLLM's max_num_seqs.
    max_batch_size: 64
    # If vLLM has an environment of its own, name its interpreter:
    # python: /opt/vllm/bin/python
    # Arguments that omni-serve does not know are passed to vLLM.
    engine_args:
      gpu_memory_utilization: 0.9
