# A language model that writes Mimi's codes. Make it first, with python examples/token_talker.py.
# It knows two sentences:
# "We walked along the river yesterday." and "Please close the kitchen window."
stages:
  talker:
    engine: codec-lm.talker
    model: ./token_talker_model
    input: {processor: "stage_processors.cascade:thinker2talker"}
    engine_args:
      prompt: [1, "{text}", 2]
      first_code_id: 300
      codebook_size: 2048
      slots: [0, 1, 2, 3, 4, 5, 6, 7]
      end_ids: [3]
    sampling: {temperature: 0.0, max_tokens: 800}    # for each sentence
  vocoder:
    engine: codec.vocoder
    model: kyutai/mimi
    input: {from: talker}
    output: audio
