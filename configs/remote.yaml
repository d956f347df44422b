# In this pipeline a model that you already serve speaks with the default Piper voices. Any server
# with OpenAI's chat API will do, such as llama.cpp, vLLM or Ollama. docs/models.md has the details.
extends: default

stages:
  thinker:
    engine: openai
    # Give the server's name for the model. null suits a server that has only one.
    model: null
    engine_args:
      # llama.cpp listens on port 8080, and Ollama on 11434.
      base_url: http://127.0.0.1:8080/v1
      # Give the name of the variable that holds the key, such as OPENAI_API_KEY, and not the key.
      api_key_env: null
      connect_seconds: 5
      # Each attempt may wait this long, including its time in the server's queue.
      first_token_seconds: 60
      next_token_seconds: 30
      # A request is tried again only before its first token, so nothing is said twice.
      retries: 2
      # Further requests wait here, and their time-outs do not run meanwhile.
      max_connections: 64
      # Rename or leave out parameters, as in {max_tokens: max_completion_tokens, temperature:
      # null}.
      rename: {}
      # These fields are added to every request, as in {reasoning_effort: low}.
      extra_body: {}
