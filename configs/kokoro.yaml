# In this pipeline the default chat model speaks with Kokoro-82M's voices, which docs/voices.md
# lists. They sound more natural than Piper's, and take about four times as much CPU.
extends: default

# The voice is a name, or a blend such as af_bella(2)+af_sky. Its first letter gives the language.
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
  # The talker turns each sentence into durations, pitch and features.
  talker:
    engine: kokoro.talker
    # The model is a Hugging Face id, or a folder with the same layout.
    model: onnx-community/Kokoro-82M-v1.0-ONNX
    engine_args:
      # Name a folder of .bin files to use those voices. null uses the model's own.
      voices: null

  # The vocoder turns the talker's output into audio.
  vocoder:
    engine: kokoro.vocoder
