# Frozen: the migration checks fingerprints of format 1 against these values.
extends: default
stages:
  thinker:
    engine: openai
    model: null
    engine_args:
      base_url: http://127.0.0.1:8080/v1
      api_key_env: null
      connect_seconds: 5
      first_token_seconds: 60
      next_token_seconds: 30
      retries: 2
      max_connections: 64
      rename: {}
      extra_body: {}
