extends: default
stages:
  vocoder:
    output: null                # the caller now hears the next stage instead
  radio:
    engine: "radio.py:Radio"    # relative to this file
    engine_args: {hiss: 0.02}
    input: {from: vocoder, processor: "radio.py:vocoder2radio"}
    output: audio
