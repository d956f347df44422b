# Qwen3-TTS reads text aloud in ten languages. The checkpoint decides how a voice is given:
#   Qwen/Qwen3-TTS-12Hz-{0.6B,1.7B}-CustomVoice   one of nine presets
#   Qwen/Qwen3-TTS-12Hz-{0.6B,1.7B}-Base          cloned from a recording
#   Qwen/Qwen3-TTS-12Hz-1.7B-VoiceDesign          described in `instructions`
# docs/voices.md shows how to put a thinker in front of it.
# To try the pipeline without the weights, make a tiny checkpoint:
#   python scripts/tiny_checkpoint.py qwen3-tts tiny
# Then pass --model tiny.

# Clients may also ask for OpenAI's names. null stands for the default voice, which `voice` sets.
# Base and VoiceDesign have no presets, so with them every one of these names does.
voices:
  alloy: null
  marin: null
  coral: serena
  sage: serena
  nova: vivian
  shimmer: vivian
  ash: ryan
  cedar: ryan
  echo: ryan
  onyx: ryan
  ballad: aiden
  fable: aiden
  verse: aiden

stages:
  # The talker turns text into audio codes.
  talker:
    engine: qwen3-tts.talker
    # The model is a Hugging Face id or a folder. --model also sets it.
    model: Qwen/Qwen3-TTS-12Hz-0.6B-Base
    input:
      processor: "stage_processors.qwen3_tts:thinker2talker"
      processor_args:
        # Longer text is spoken in parts of about this size, all in one voice.
        part_bytes: 400
    # You can also name cpu, mps, or a GPU's number.
    devices: auto
    # auto is int8 on a CPU and bfloat16 on a GPU. float32 is the model's own arithmetic.
    dtype: auto
    # One step serves up to this many requests. No request waits for a batch to fill.
    max_batch_size: 16
    sampling:
      # A temperature of 0 also makes the talker's code predictor greedy.
      temperature: 0.9
      top_k: 50
      repetition_penalty: 1.05
      # One part has at most this many frames of 80 ms.
      max_tokens: 2048
    engine_args:
      # With true, the talker reads each part whole before it starts to speak.
      whole_text: false
      # On CUDA, steps are replayed as graphs. false runs them eagerly.
      graphs: auto

  # The vocoder turns the codes into audio.
  vocoder:
    engine: qwen3-tts.vocoder
    input:
      from: talker
      processor: "stage_processors.qwen3_tts:talker2vocoder"
      # Chunks grow from first_frames to max_frames. Their size changes only the rounding.
      processor_args:
        first_frames: 1
        max_frames: 25
    devices: auto
    max_batch_size: 16
    # One step decodes up to this many frames.
    max_batch_tokens: 64
    engine_args:
      graphs: auto
    output: audio
