# Read configs/voice.yaml, which extends configs/default.yaml
#
#   (audio) -> listener -> (transcript)       gives segments, language, language_name, seconds, warnings, messages, tools, tool_choice, json_schema, chat_template_kwargs, skip_special_tokens
#   (prompt) or listener -> thinker -> (text) gives text, token_ids, reasoning, tool_calls, prompt_tokens
#   thinker -> talker                         gives means, log_scales, durations, sentence, pause, words, warnings
#   talker -> vocoder -> (audio)              gives audio, sample_rate, words, warnings
#
stages:
  listener:
    engine: whisper
    model: openai/whisper-base
    output: transcript
    replicas: 1
    max_batch_size: 8
    devices: auto
    dtype: auto
    engine_args:
      language: null
      short_windows: true
  thinker:
    engine: transformers
    model: HuggingFaceTB/SmolLM2-135M-Instruct
    input:
      from: listener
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
    engine: piper.talker
    model: rhasspy/piper-voices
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
  vocoder:
    engine: piper.vocoder
    input:
      from: talker
    output: audio
    replicas: 1
    max_batch_size: 8
    devices: auto
    dtype: auto
    engine_args:
      first_chunk_frames: 16
      chunk_frames: 64
      gain: 2.0
voice: en_US-ljspeech-medium
voices:
  alloy: null
  coral: null
  marin: null
  nova: null
  sage: null
  shimmer: null
  ash: en_US-john-medium
  ballad: en_US-john-medium
  cedar: en_US-john-medium
  echo: en_US-john-medium
  fable: en_US-john-medium
  onyx: en_US-john-medium
  verse: en_US-john-medium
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
