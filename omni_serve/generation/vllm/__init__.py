"""vLLM as a source of tokens. Templates, tools and text are as in every text engine."""
