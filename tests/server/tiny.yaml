voice: low
voices: {alloy: null, onyx: high}
turn_model: false
stages:
  thinker:
    engine: tests.server.engines:Parrot
    output: text
  vocoder:
    engine: tests.server.engines:Whistler
    input: {from: thinker, processor: "tests.engines_for_tests:split_words"}
    output: audio
