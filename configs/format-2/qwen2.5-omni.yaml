# Frozen: the migration checks fingerprints of format 2 against these values.
model: Qwen/Qwen2.5-Omni-7B
voice: chelsie
voices: {alloy: null, marin: null, coral: chelsie, nova: chelsie, sage: chelsie, shimmer: chelsie, ash: ethan,
  cedar: ethan, echo: ethan, onyx: ethan, ballad: ethan, fable: ethan, verse: ethan}
stages:
  thinker:
    engine: qwen2.5-omni.thinker
    devices: auto
    dtype: auto
    max_batch_size: 16
    max_batch_tokens: 2048
    system_prompt: You are Qwen, a virtual human developed by the Qwen Team, Alibaba Group, capable of
      perceiving auditory and visual inputs, as well as generating text and speech.
    sampling: {temperature: 0.0, max_tokens: 1024}
    engine_args: {video_fps: 2.0, max_picture_tokens: null, verbatim_part_tokens: 120}
    output: text
  talker:
    engine: qwen2.5-omni.talker
    input: {from: thinker, processor: 'stage_processors.qwen2_5_omni:thinker2talker'}
    devices: auto
    max_batch_size: 16
    max_batch_tokens: 2048
    sampling: {temperature: 0.9, top_p: 0.8, top_k: 40, repetition_penalty: 1.05, max_tokens: 4096}
  vocoder:
    engine: qwen2.5-omni.vocoder
    input: {from: talker}
    devices: auto
    max_batch_size: 8
    engine_args: {chunk_codes: 48}
    output: audio
