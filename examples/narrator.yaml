voice: linda
stages:
  thinker:
    engine: transformers
    model: HuggingFaceTB/SmolLM2-135M-Instruct
    output: text
  narrator:
    engine: "narrator.py:Narrator"    # relative to this file
    input: {from: thinker, processor: "stage_processors.cascade:thinker2talker"}
    output: audio
