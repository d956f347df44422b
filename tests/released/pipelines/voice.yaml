# The default pipeline with ears: Whisper transcribes what is said to it. docs/listening.md has the
# details. Text passes the listener by, and a transcription uses nothing else.
extends: default

stages:
  listener:                     # turns speech into text
    engine: whisper
    model: openai/whisper-base  # a hub id or a folder; whisper-small hears better and costs more
    devices: auto
    dtype: auto
    max_batch_size: 8
    engine_args:
      language: null            # such as en; null detects it in each recording
    output: transcript

  thinker:
    input: {from: listener}     # the prompt, with its audio turned into text
