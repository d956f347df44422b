# The default chat model with Kokoro-82M's voices: more natural than Piper's, for about four times
# the CPU. docs/voices.md lists them.
extends: default

# A name, or a blend such as af_bella(2)+af_sky. The first letter gives the language.
voice: af_heart

# HTTP clients may ask for these names and for Kokoro's own, alone or blended.
voices:
  alloy: af_alloy
  ash: am_adam
  ballad: bm_george
  cedar: am_michael
  coral: af_bella
  echo: am_echo
  fable: bm_fable
  marin: af_heart
  nova: af_nova
  onyx: am_onyx
  sage: af_sarah
  shimmer: af_sky
  verse: am_puck

stages:
  talker:                       # turns each sentence into durations, pitch and features
    engine: kokoro.talker
    model: onnx-community/Kokoro-82M-v1.0-ONNX    # a hub id, or a folder laid out like it
    engine_args:
      voices: null              # a folder of .bin files; null takes the model's own

  vocoder:                      # turns those into samples
    engine: kokoro.vocoder
