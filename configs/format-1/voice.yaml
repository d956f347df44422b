# Frozen: the migration checks fingerprints of format 1 against these values.
extends: default
stages:
  listener:
    engine: whisper
    model: openai/whisper-base
    devices: auto
    dtype: auto
    max_batch_size: 8
    engine_args: {language: null}
    output: transcript
  thinker:
    input: {from: listener}
