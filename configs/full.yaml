# Everything that runs on a CPU, in one server: Whisper hears, a small chat model answers, and
# Piper or Kokoro speaks. A request's voice chooses between the two, and runs only that branch.
extends: voice

tasks:                          # where each kind of request enters
  transcribe: listener
  chat: thinker
  speak: [piper_talker, kokoro_talker]

# OpenAI's names stay Piper's, as in default.yaml. Kokoro's voices go by their own names, such as
# af_heart; add lines like these to give them others, or a blend.
voices:
  natural: af_heart

stages:
  talker: null
  vocoder: null

  piper_talker:                 # fast
    engine: piper.talker
    model: rhasspy/piper-voices
    input: {from: thinker, processor: "stage_processors.cascade:thinker2talker"}

  piper_vocoder:
    engine: piper.vocoder
    input: {from: piper_talker}
    output: audio

  kokoro_talker:                # more natural, for several times the CPU
    engine: kokoro.talker
    model: onnx-community/Kokoro-82M-v1.0-ONNX
    input: {from: thinker, processor: "stage_processors.cascade:thinker2talker"}
    engine_args:
      voices: null              # a folder of .bin files; null takes the model's own

  kokoro_vocoder:
    engine: kokoro.vocoder
    input: {from: kokoro_talker}
    output: audio
