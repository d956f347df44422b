"""vLLM as a stage. It chooses the tokens; templates, tools and text are as in every text engine."""
