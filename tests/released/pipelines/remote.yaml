# A model that you already serve, speaking with the default Piper voices. It takes any server with
# OpenAI's chat API, such as llama.cpp, vLLM or Ollama. docs/remote.md has the details.
extends: default

stages:
  thinker:
    engine: openai
    model: null                 # the server's name for it; null suits a server with one model
    engine_args:
      base_url: http://127.0.0.1:8080/v1    # llama.cpp's port; Ollama's is 11434
      api_key_env: null         # the NAME of the variable that holds the key: OPENAI_API_KEY
      connect_seconds: 5
      first_token_seconds: 60   # for each attempt, time in the server's queue included
      next_token_seconds: 30
      retries: 2                # only before the first token, so nothing is said twice
      max_connections: 64       # further requests wait here, and their clocks do not run
      rename: {}                # such as {max_tokens: max_completion_tokens, temperature: null}
      extra_body: {}            # added to every request, such as {reasoning_effort: low}
