# Read configs/qwen2.5-omni.yaml
#
#   (prompt) -> thinker -> (text)        gives text, token_ids, reasoning, tool_calls, prompt_tokens, prompt_embeds, prompt_hidden, prompt_positions, media_mask, tts_bos_embed, tts_eos_embed, tts_pad_embed, reply_embeds, reply_hidden
#   thinker -> talker                    gives codes
#   talker -> vocoder -> (audio)         gives audio, sample_rate
#
stages:
  thinker:
    engine: qwen2.5-omni.thinker
    model: Qwen/Qwen2.5-Omni-7B
    output: text
    replicas: 1
    max_batch_size: 16
    max_batch_tokens: 2048
    devices: auto
    dtype: auto
    system_prompt: You are Qwen, a virtual human developed by the Qwen Team, Alibaba Group, capable of
      perceiving auditory and visual inputs, as well as generating text and speech.
    sampling:
      temperature: 0.0
      top_p: 1.0
      top_k: 0
      repetition_penalty: 1.0
      max_tokens: 1024
      stop: []
    engine_args:
      video_fps: 2.0
      max_picture_tokens: null
      verbatim_part_tokens: 120
  talker:
    engine: qwen2.5-omni.talker
    input:
      from: thinker
      processor: stage_processors.qwen2_5_omni:thinker2talker
    replicas: 1
    max_batch_size: 16
    max_batch_tokens: 2048
    devices: auto
    dtype: auto
    sampling:
      temperature: 0.9
      top_p: 0.8
      top_k: 40
      repetition_penalty: 1.05
      max_tokens: 4096
      stop: []
  vocoder:
    engine: qwen2.5-omni.vocoder
    input:
      from: talker
    output: audio
    replicas: 1
    max_batch_size: 8
    devices: auto
    dtype: auto
    engine_args:
      chunk_codes: 48
voice: chelsie
voices:
  alloy: null
  marin: null
  coral: chelsie
  nova: chelsie
  sage: chelsie
  shimmer: chelsie
  ash: ethan
  cedar: ethan
  echo: ethan
  onyx: ethan
  ballad: ethan
  fable: ethan
  verse: ethan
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
