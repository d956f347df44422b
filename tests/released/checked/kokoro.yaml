# Read configs/kokoro.yaml, which extends configs/default.yaml
#
#   (prompt) -> thinker -> (text)        gives text, token_ids, reasoning, tool_calls, prompt_tokens
#   thinker -> talker                    gives frames, pause, words, warnings
#   talker -> vocoder -> (audio)         gives audio, sample_rate, words, warnings
#
stages:
  thinker:
    engine: transformers
    model: HuggingFaceTB/SmolLM2-135M-Instruct
    output: text
    replicas: 1
    max_batch_size: 16
    devices: auto
    dtype: auto
    system_prompt: You are a helpful voice assistant. Answer in a few short sentences.
    sampling:
      temperature: 0.7
      top_p: 0.9
      top_k: 0
      repetition_penalty: 1.0
      max_tokens: 256
      stop: []
    engine_args:
      hidden_states: []
  talker:
    engine: kokoro.talker
    model: onnx-community/Kokoro-82M-v1.0-ONNX
    input:
      from: thinker
      processor: stage_processors.cascade:thinker2talker
      processor_args:
        pronunciations: {}
        first_clause_words: 3
        sentence_pause: 0.25
        paragraph_pause: 0.6
    replicas: 1
    max_batch_size: 8
    devices: auto
    dtype: auto
    engine_args:
      voices: null
  vocoder:
    engine: kokoro.vocoder
    input:
      from: talker
    output: audio
    replicas: 1
    max_batch_size: 8
    devices: auto
    dtype: auto
    engine_args:
      gain: 1.0
voice: af_heart
voices:
  alloy: af_alloy
  coral: af_bella
  marin: af_heart
  nova: af_nova
  sage: af_sarah
  shimmer: af_sky
  ash: am_adam
  ballad: bm_george
  cedar: am_michael
  echo: am_echo
  fable: bm_fable
  onyx: am_onyx
  verse: am_puck
launcher: local
scheduler: deadline
limits:
  max_requests: 512
  max_wait_seconds: 10.0
  max_text_chars: 200000
  max_messages: 2000
  max_body_bytes: 67108864
  max_media_bytes: 33554432
  max_media_seconds: 1800.0
  max_json_depth: 64
  slow_client_seconds: 60.0
supervision:
  max_restarts: 5
  hang_seconds: 10.0
  step_seconds: 300.0
  restart_seconds: 120.0
  drain_seconds: 30.0
