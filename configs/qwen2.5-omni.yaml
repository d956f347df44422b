# Qwen2.5-Omni reads text, images, audio and video, and answers in text and speech.
# To try the pipeline without the released weights, make a tiny checkpoint:
#   python scripts/tiny_checkpoint.py qwen2.5-omni tiny
# Then pass --model tiny.

# You can also use Qwen/Qwen2.5-Omni-3B, or a folder. Each stage loads only its own part.
model: Qwen/Qwen2.5-Omni-7B

# The checkpoint's speakers are chelsie and ethan.
voice: chelsie

# Clients may also ask for OpenAI's names. null stands for the voice above.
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

stages:
  # The thinker writes the reply.
  thinker:
    engine: qwen2.5-omni.thinker
    # You can also name cpu, or GPU numbers. "0,1" spreads the layers over two GPUs.
    devices: auto
    # auto is the fastest on this hardware. float32 gives the same result in any batch.
    dtype: auto
    # One step serves up to this many requests. No request waits for a batch to fill.
    max_batch_size: 16
    # One step reads up to this many positions. A longer prompt takes several steps.
    max_batch_tokens: 2048
    # The talker expects exactly this system prompt. With another one, speech may be garbled.
    system_prompt: >-
      You are Qwen, a virtual human developed by the Qwen Team, Alibaba Group, capable of
      perceiving auditory and visual inputs, as well as generating text and speech.
    sampling:
      # A temperature of 0 always takes the likeliest token.
      temperature: 0.0
      # A longer reply is cut, and its finish_reason is "length".
      max_tokens: 1024
    engine_args:
      # The model sees this many frames of each second of a video.
      video_fps: 2.0
      # Larger images and frames are scaled down. null uses the model's own limit.
      max_picture_tokens: null
      # Longer text to be read aloud is spoken in parts, which fit the talker's limit.
      verbatim_part_tokens: 120
    # This stage's text is returned to the caller.
    output: text

  # The talker turns the thinker's hidden states into audio codes as they come.
  talker:
    engine: qwen2.5-omni.talker
    input: {from: thinker, processor: "stage_processors.qwen2_5_omni:thinker2talker"}
    devices: auto
    max_batch_size: 16
    max_batch_tokens: 2048
    sampling:
      temperature: 0.9
      top_p: 0.8
      top_k: 40
      repetition_penalty: 1.05
      # A code lasts 20 ms. Longer speech is cut, and its finish_reason is "length".
      max_tokens: 16384
    # On CUDA, steps are replayed as graphs unless graphs is false. The KV cache takes what the
    # stages leave free, or else cache_share of the device. The thinker has both settings too.
    # engine_args:
    #   graphs: false
    #   cache_share: 0.05

  # The vocoder turns the codes into audio. It always runs in float32.
  vocoder:
    engine: qwen2.5-omni.vocoder
    input: {from: talker}
    devices: auto
    max_batch_size: 8
    engine_args:
      # Streamed chunks only approximate the model's whole decode. A chunk as long as the talker's
      # max_tokens gives the exact audio, but none of it before the talker has finished.
      chunk_codes: 48
    output: audio
