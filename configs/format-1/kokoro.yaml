# Frozen: the migration checks fingerprints of format 1 against these values.
extends: default
voice: af_heart
voices: {alloy: af_alloy, ash: am_adam, ballad: bm_george, cedar: am_michael, coral: af_bella, echo: am_echo,
  fable: bm_fable, marin: af_heart, nova: af_nova, onyx: am_onyx, sage: af_sarah, shimmer: af_sky, verse: am_puck}
stages:
  talker:
    engine: kokoro.talker
    model: onnx-community/Kokoro-82M-v1.0-ONNX
    engine_args: {voices: null}
  vocoder: {engine: kokoro.vocoder}
