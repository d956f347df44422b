# This is the default pipeline with speech input, which Whisper transcribes. A prompt that is only
# text skips that stage, and a transcription uses no other. docs/models.md has the details.
extends: default

stages:
  # The listener is the speech recogniser: it turns speech into text.
  listener:
    engine: whisper
    # The model is a Hugging Face id or a folder. whisper-small is more accurate, and slower.
    model: openai/whisper-base
    devices: auto
    dtype: auto
    max_batch_size: 8
    engine_args:
      # Give a code such as en. With null, the language is detected in each recording.
      language: null
    output: transcript

  thinker:
    # The thinker gets the prompt with its audio turned into text.
    input: {from: listener}
