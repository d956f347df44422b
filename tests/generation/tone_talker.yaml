# Each sentence of the reply becomes tones, not speech: see tone_talker.py.
stages:
  thinker:
    engine: transformers
    sampling: {temperature: 0.7, max_tokens: 64}
    output: text
  talker:
    engine: "tone_talker.py:Talker"
    model: HuggingFaceTB/SmolLM2-135M-Instruct
    input: {from: thinker, processor: "stage_processors.cascade:thinker2talker"}
    sampling: {temperature: 0.8, top_k: 50, max_tokens: 24}    # for each sentence
    output: audio
