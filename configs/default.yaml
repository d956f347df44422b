# In this pipeline a small chat model speaks with Piper voices. It runs on a laptop's CPU.
# `omni-serve check --config FILE` prints every effective value of a file like this one, and
# `omni-serve check --keys` describes every key.

# The default voice is the name of any Piper voice, such as en_GB-cori-high, or the path of an .onnx
# file that has its .onnx.json beside it.
voice: en_US-ljspeech-medium

# HTTP clients may ask for these names. null stands for the voice above. Each voice loads when it is
# first used, and a `high` voice takes several times as much CPU as a `medium` one.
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

stages:
  # The thinker writes the reply.
  thinker:
    # The engine is a built-in name, module:Class or file.py:Class.
    engine: transformers
    # The model is a Hugging Face id or a folder.
    model: HuggingFaceTB/SmolLM2-135M-Instruct
    # You can also name cpu, mps, or GPU numbers such as "0,1".
    devices: auto
    # auto is the fastest on this hardware. float32 gives the same reply in any batch.
    dtype: auto
    # One step serves up to this many requests. No request waits for a batch to fill.
    max_batch_size: 16
    system_prompt: You are a helpful voice assistant. Answer in a few short sentences.
    sampling:
      # A temperature of 0 always takes the likeliest token.
      temperature: 0.7
      top_p: 0.9
      # A reply that reaches max_tokens is cut, and its finish_reason is "length". The default is:
      # max_tokens: 4096
    # This stage's text is returned to the caller.
    output: text

  # The talker turns each sentence into sounds and their durations.
  talker:
    engine: piper.talker
    # Voices are found by name in this Hugging Face repository or folder.
    model: rhasspy/piper-voices
    input:
      from: thinker
      # The processor cuts the thinker's text into sentences.
      processor: "stage_processors.cascade:thinker2talker"
    max_batch_size: 8

  # The vocoder turns the talker's output into audio, a fraction of a second at a time.
  vocoder:
    engine: piper.vocoder
    input: {from: talker}
    max_batch_size: 8
    # This many processes run the stage. Each request goes to the least loaded one.
    replicas: 1
    output: audio
