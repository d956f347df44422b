# This is the default pipeline with vLLM as its thinker, so any model that vLLM serves can speak.
# Choose the model with --model. The pipeline has not yet run on a GPU. docs/models.md has the details.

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
      # vLLM's official wheel needs a GPU, and scripts/test_backends.sh installs a build for the CPU
      # into .venv-vllm. With that one, set the stage's dtype to float32, and add these:
      # enforce_eager: true
      # kv_cache_memory_bytes: 536870912
      # max_model_len: 2048
