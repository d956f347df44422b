# Frozen: the migration checks fingerprints of format 1 against these values.
model: Qwen/Qwen3-Omni-30B-A3B-Instruct
voice: ethan
voices: {alloy: null, marin: null, coral: chelsie, nova: chelsie, sage: chelsie, shimmer: chelsie, ash: ethan,
  cedar: ethan, echo: ethan, onyx: ethan, ballad: aiden, fable: aiden, verse: aiden}
stages:
  thinker:
    engine: qwen3-omni.thinker
    devices: auto
    dtype: auto
    max_batch_size: 16
    max_batch_tokens: 2048
    sampling: {temperature: 0.7, top_p: 0.8, top_k: 20, max_tokens: 1024}
    engine_args: {video_fps: 2.0, max_picture_tokens: null, verbatim_part_tokens: 300}
    output: text
  talker:
    engine: qwen3-omni.talker
    input: {from: thinker, processor: 'stage_processors.qwen3_omni:thinker2talker'}
    devices: auto
    max_batch_size: 16
    max_batch_tokens: 2048
    sampling: {temperature: 0.9, top_k: 50, repetition_penalty: 1.05, max_tokens: 4096}
  vocoder:
    engine: qwen3-omni.vocoder
    input:
      from: talker
      processor: stage_processors.qwen3_omni:talker2code2wav
      processor_args: {first_frames: 1, max_frames: 25}
    devices: auto
    max_batch_size: 16
    max_batch_tokens: 64
    output: audio
