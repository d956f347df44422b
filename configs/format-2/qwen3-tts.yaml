# Frozen: the migration checks fingerprints of format 2 against these values.
stages:
  talker:
    engine: qwen3-tts.talker
    model: Qwen/Qwen3-TTS-12Hz-0.6B-Base
    input:
      processor: stage_processors.qwen3_tts:thinker2talker
      processor_args: {part_bytes: 400}
    devices: auto
    dtype: auto
    max_batch_size: 16
    sampling: {temperature: 0.9, top_k: 50, repetition_penalty: 1.05, max_tokens: 2048}
    engine_args: {whole_text: false, graphs: auto}
  vocoder:
    engine: qwen3-tts.vocoder
    input:
      from: talker
      processor: stage_processors.qwen3_tts:talker2vocoder
      processor_args: {first_frames: 1, max_frames: 25}
    devices: auto
    max_batch_size: 16
    max_batch_tokens: 64
    engine_args: {graphs: auto}
    output: audio
