# Read configs/qwen3-omni-vllm.yaml, which extends configs/qwen3-omni.yaml
#
#   (prompt) -> thinker -> (text)        gives text, token_ids, reasoning, tool_calls, prompt_tokens, prompt_embeds, prompt_hidden, prompt_positions, media_mask, tts_bos_embed, tts_eos_embed, tts_pad_embed, reply_embeds, user_mask, header_start
#   thinker -> talker                    gives codes
#   talker -> vocoder -> (audio)         gives audio, sample_rate
#
stages:
  thinker:
    engine: vllm.qwen3-omni
    model: Qwen/Qwen3-Omni-30B-A3B-Instruct
    output: text
    replicas: 1
    max_batch_size: 64
    max_batch_tokens: 8192
    devices: '0'
    dtype: auto
    sampling:
      temperature: 0.7
      top_p: 0.8
      top_k: 20
      repetition_penalty: 1.0
      max_tokens: 1024
      stop: []
    engine_args:
      video_fps: 2.0
      max_picture_tokens: null
      verbatim_part_tokens: 300
      max_video_frames: 256
      gpu_memory_utilization: 0.92
      max_model_len: 32768
      compilation_config:
        mode: 0
        cudagraph_mode: FULL_DECODE_ONLY
  talker:
    engine: qwen3-omni.talker
    input:
      from: thinker
      processor: stage_processors.qwen3_omni:thinker2talker
    replicas: 1
    max_batch_size: 16
    max_batch_tokens: 2048
    devices: '1'
    dtype: auto
    sampling:
      temperature: 0.9
      top_p: 1.0
      top_k: 50
      repetition_penalty: 1.05
      max_tokens: 4096
      stop: []
  vocoder:
    engine: qwen3-omni.vocoder
    input:
      from: talker
      processor: stage_processors.qwen3_omni:talker2code2wav
      processor_args:
        first_frames: 1
        max_frames: 25
    output: audio
    replicas: 1
    max_batch_size: 16
    max_batch_tokens: 64
    devices: '1'
    dtype: auto
voice: ethan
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
  ballad: aiden
  fable: aiden
  verse: aiden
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
