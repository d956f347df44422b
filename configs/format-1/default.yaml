# Frozen: the migration checks fingerprints of format 1 against these values.
voice: en_US-ljspeech-medium
voices: {alloy: null, coral: null, marin: null, nova: null, sage: null, shimmer: null, ash: en_US-john-medium,
  ballad: en_US-john-medium, cedar: en_US-john-medium, echo: en_US-john-medium, fable: en_US-john-medium,
  onyx: en_US-john-medium, verse: en_US-john-medium}
stages:
  thinker:
    engine: transformers
    model: HuggingFaceTB/SmolLM2-135M-Instruct
    devices: auto
    dtype: auto
    max_batch_size: 16
    system_prompt: You are a helpful voice assistant. Answer in a few short sentences.
    sampling: {temperature: 0.7, top_p: 0.9, max_tokens: 256}
    output: text
  talker:
    engine: piper.talker
    model: rhasspy/piper-voices
    input: {from: thinker, processor: 'stage_processors.cascade:thinker2talker'}
    max_batch_size: 8
  vocoder:
    engine: piper.vocoder
    input: {from: talker}
    max_batch_size: 8
    replicas: 1
    output: audio
