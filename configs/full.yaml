# This pipeline has everything that runs on a CPU. Whisper transcribes, a small chat model answers,
# and Piper or Kokoro speaks. A request runs only the branch that has its voice.
extends: voice

# Each kind of request enters the pipeline at the stage that is named here.
tasks:
  transcribe: listener
  chat: thinker
  speak: [piper_talker, kokoro_talker]

# OpenAI's names stand for Piper voices, as in default.yaml. Kokoro's voices go by their own names,
# such as af_heart. Add lines like the one below to give a voice or a blend another name.
voices:
  natural: af_heart

stages:
  talker: null
  vocoder: null

  # Piper is the faster branch.
  piper_talker:
    engine: piper.talker
    model: rhasspy/piper-voices
    input: {from: thinker, processor: "stage_processors.cascade:thinker2talker"}

  piper_vocoder:
    engine: piper.vocoder
    input: {from: piper_talker}
    output: audio

  # Kokoro sounds more natural, and takes several times as much CPU.
  kokoro_talker:
    engine: kokoro.talker
    model: onnx-community/Kokoro-82M-v1.0-ONNX
    input: {from: thinker, processor: "stage_processors.cascade:thinker2talker"}
    engine_args:
      # Name a folder of .bin files to use those voices. null uses the model's own.
      voices: null

  kokoro_vocoder:
    engine: kokoro.vocoder
    input: {from: kokoro_talker}
    output: audio
