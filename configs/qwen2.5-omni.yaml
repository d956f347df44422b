# Qwen2.5-Omni: one checkpoint that reads text, images, audio and video, and answers in text and speech.
# To try the pipeline without the released weights:
#   python scripts/tiny_checkpoint.py qwen2.5-omni tiny    and then pass    --model tiny

model: Qwen/Qwen2.5-Omni-7B     # or Qwen/Qwen2.5-Omni-3B, or a folder; each stage loads only its part

voice: chelsie                  # the checkpoint's speakers: chelsie and ethan

# OpenAI's names, for clients that ask for them. null is the voice above.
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
  thinker:                      # writes the reply
    engine: qwen2.5-omni.thinker
    devices: auto               # cpu, or GPU numbers: "0,1" spreads the layers over two
    dtype: auto                 # the fastest here; float32 gives the same result in any batch
    max_batch_size: 16          # requests in one step; none waits for a batch to fill
    max_batch_tokens: 2048      # positions in one step; a longer prompt is read in pieces
    # The talker expects exactly this. With another system prompt, speech may be garbled.
    system_prompt: >-
      You are Qwen, a virtual human developed by the Qwen Team, Alibaba Group, capable of
      perceiving auditory and visual inputs, as well as generating text and speech.
    sampling:
      temperature: 0.0          # 0 always takes the likeliest token
      max_tokens: 1024          # a longer reply is cut, with finish_reason "length"
    engine_args:
      video_fps: 2.0            # frames a second that the model sees of a video
      max_picture_tokens: null  # scale larger images and frames down; null: the model's own limit
      verbatim_part_tokens: 120 # longer verbatim text is spoken in parts, to fit the talker's limit
    output: text                # returned to the caller

  talker:                       # turns the thinker's hidden states into codes as they come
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
      max_tokens: 4096          # codes of 20 ms; longer speech is cut, with finish_reason "length"
    # engine_args:
    #   graphs: false           # on CUDA, steps are replayed as graphs unless you say so
    #   cache_share: 0.05       # of the device's memory, for keys and values; the thinker has one too

  vocoder:                      # turns codes into samples, always in float32
    engine: qwen2.5-omni.vocoder
    input: {from: talker}
    devices: auto
    max_batch_size: 8
    engine_args:
      # Streamed chunks only approximate the model's whole decode. 4096, the talker's limit, gives
      # the exact audio, but none of it before the talker has finished.
      chunk_codes: 48
    output: audio
