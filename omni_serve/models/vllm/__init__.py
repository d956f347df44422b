"""The `vllm` engine: any model that vLLM serves, as a thinker."""
