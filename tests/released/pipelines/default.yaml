# A small chat model that speaks with Piper voices. It runs on a laptop's CPU.
# `omni-serve check --config FILE` shows what a file amounts to; docs/configuration.md lists every key.

# Any Piper voice by name (en_GB-cori-high), or the path of an .onnx file with its .onnx.json.
voice: en_US-ljspeech-medium

# The names that HTTP clients may ask for. null is the voice above. Each loads on first use.
# A `high` voice takes several times the CPU of a `medium` one.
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
  thinker:                      # writes the reply
    engine: transformers        # a built-in name, module:Class or file.py:Class
    model: HuggingFaceTB/SmolLM2-135M-Instruct    # a hub id or a folder
    devices: auto               # cpu, mps, or GPU numbers such as "0,1"
    dtype: auto                 # the fastest here; float32 gives the same reply in any batch
    max_batch_size: 16          # requests in one step; none waits for a batch to fill
    system_prompt: You are a helpful voice assistant. Answer in a few short sentences.
    sampling:
      temperature: 0.7          # 0 always takes the likeliest token
      top_p: 0.9
      max_tokens: 256           # a longer reply is cut, with finish_reason "length"
    output: text                # returned to the caller

  talker:                       # turns each sentence into sounds and their durations
    engine: piper.talker
    model: rhasspy/piper-voices # where voices are found by name: a hub id or a folder
    input:
      from: thinker
      processor: "stage_processors.cascade:thinker2talker"    # cuts the text into sentences
    max_batch_size: 8

  vocoder:                      # turns those into samples, a fraction of a second at a time
    engine: piper.vocoder
    input: {from: talker}
    max_batch_size: 8
    replicas: 1                 # processes; a request goes to the least loaded
    output: audio
