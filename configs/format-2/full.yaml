# Frozen: the migration checks fingerprints of format 2 against these values.
extends: voice
tasks:
  transcribe: listener
  chat: thinker
  speak: [piper_talker, kokoro_talker]
voices: {natural: af_heart}
stages:
  talker: null
  vocoder: null
  piper_talker:
    engine: piper.talker
    model: rhasspy/piper-voices
    input: {from: thinker, processor: 'stage_processors.cascade:thinker2talker'}
  piper_vocoder:
    engine: piper.vocoder
    input: {from: piper_talker}
    output: audio
  kokoro_talker:
    engine: kokoro.talker
    model: onnx-community/Kokoro-82M-v1.0-ONNX
    input: {from: thinker, processor: 'stage_processors.cascade:thinker2talker'}
    engine_args: {voices: null}
  kokoro_vocoder:
    engine: kokoro.vocoder
    input: {from: kokoro_talker}
    output: audio
