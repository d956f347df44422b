limits: {max_voices: 6, max_voice_bytes: 3000000}
stages:
  listener: {engine: "tests.server.engines:Counter", output: transcript}
  thinker:
    engine: tests.server.engines:Parrot
    input: {from: listener}
    output: text
  vocoder:
    engine: tests.server.engines:Mimic
    input: {from: thinker, processor: "tests.engines_for_tests:split_words"}
    output: audio
