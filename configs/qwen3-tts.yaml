# Qwen3-TTS reads text aloud in ten languages. The checkpoint decides how a voice is given:
#   Qwen/Qwen3-TTS-12Hz-{0.6B,1.7B}-CustomVoice   one of nine presets
#   Qwen/Qwen3-TTS-12Hz-{0.6B,1.7B}-Base          cloned from a recording
#   Qwen/Qwen3-TTS-12Hz-1.7B-VoiceDesign          described in `instructions`
# docs/qwen3-tts.md puts a thinker in front. To try the pipeline without the weights:
#   python scripts/tiny_checkpoint.py qwen3-tts tiny    and then pass    --model tiny

stages:
  talker:                       # turns text into codes
    engine: qwen3-tts.talker
    model: Qwen/Qwen3-TTS-12Hz-0.6B-Base   # a hub id or a folder; --model sets it
    input:
      processor: "stage_processors.qwen3_tts:thinker2talker"
      processor_args:
        part_bytes: 400         # longer text is spoken in parts of about this size, in one voice
    devices: auto               # cpu, mps, or a GPU's number
    dtype: auto                 # int8 is the fastest on a CPU; float32 gives the same in any batch
    max_batch_size: 16          # requests in one step; none waits for a batch to fill
    sampling:
      temperature: 0.9          # 0 makes its code predictor greedy too
      top_k: 50
      repetition_penalty: 1.05
      max_tokens: 2048          # frames of 80 ms in one part
    engine_args:
      whole_text: false         # true reads each part whole before speaking it
      graphs: auto              # on CUDA, steps are replayed as graphs; false runs them eagerly

  vocoder:                      # turns codes into samples
    engine: qwen3-tts.vocoder
    input:
      from: talker
      processor: "stage_processors.qwen3_tts:talker2vocoder"
      processor_args:           # chunks grow from the one to the other; the audio is the same
        first_frames: 1
        max_frames: 25
    devices: auto
    max_batch_size: 16
    max_batch_tokens: 64        # frames in one step
    engine_args:
      graphs: auto
    output: audio
