# Pocket TTS reads text aloud on a CPU, in a preset voice or in one cloned from a recording.
# Cloning needs the gated weights: accept the terms at https://huggingface.co/kyutai/pocket-tts, and
# set HF_TOKEN. docs/voices.md lists the models, and shows how to put a thinker in front of one.
# To try the pipeline without the weights, make a small random checkpoint:
#   python scripts/tiny_checkpoint.py pocket-tts tiny
# Then pass --model tiny.

# The voice is a preset or a recording's path. null is a native speaker of the model's language.
voice: null

# Clients may also ask for OpenAI's names. null stands for the voice above.
voices:
  alloy: null
  ash: michael
  ballad: charles
  cedar: george
  coral: jane
  echo: marius
  fable: paul
  marin: null
  nova: eve
  onyx: javert
  sage: mary
  shimmer: azelma
  verse: jean

stages:
  # The talker turns text into latents, each of 80 ms.
  talker:
    engine: pocket-tts.talker
    # The model is one of its makers' names, such as german, french_24l or english_7m_2026-10, or a
    # YAML file in their format. --model also sets it.
    model: english
    input:
      processor: "stage_processors.pocket_tts:thinker2talker"
    # You can also name cpu, mps, or a GPU's number.
    devices: auto
    # auto is int8 on a CPU and bfloat16 on a GPU. float32 is the model's own arithmetic.
    dtype: auto
    # One step serves up to this many requests. No request waits for a batch to fill.
    max_batch_size: 16
    # The temperature is the variance of the noise. Unless it is set, it is the model's own.
    # sampling: {temperature: 0.3}
    engine_args:
      # On CUDA, steps are replayed as graphs. false runs them eagerly.
      graphs: auto

  # The vocoder turns the latents into audio.
  vocoder:
    engine: pocket-tts.vocoder
    input:
      from: talker
      processor: "stage_processors.pocket_tts:talker2vocoder"
      # Chunks grow from first_frames to max_frames. Their size changes only the rounding.
      processor_args:
        first_frames: 1
        max_frames: 12
    devices: auto
    max_batch_size: 16
    # One step decodes up to this many frames.
    max_batch_tokens: 32
    engine_args:
      graphs: auto
    output: audio
