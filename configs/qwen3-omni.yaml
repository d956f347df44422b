# Qwen3-Omni reads text, images, audio and video, and answers in text and speech.
# The released weights take about 70 GB. To try the pipeline without them, make a tiny checkpoint:
#   python scripts/tiny_checkpoint.py qwen3-omni tiny
# Then pass --model tiny.
#
# On one GPU of 80 GB the weights leave room for about 50 seconds of video. For more, lower
# video_fps or max_picture_tokens, or give the talker and the vocoder another GPU.

# The model is a Hugging Face id or a folder. Each stage loads only its own part.
model: Qwen/Qwen3-Omni-30B-A3B-Instruct

# The checkpoint's speakers are ethan, chelsie and aiden.
voice: ethan

# Clients may also ask for OpenAI's names. null stands for the voice above.
voices:
  alloy: null
  marin: null
  coral: chelsie
  nova: chelsie
  sage: chelsie
  shimmer: chelsie
  ash: ethan
  cedar: ethan
  echo: ethan
  onyx: ethan
  ballad: aiden
  fable: aiden
  verse: aiden

stages:
  # The thinker writes the reply.
  thinker:
    engine: qwen3-omni.thinker
    # You can also name cpu, or GPU numbers. "0,1" spreads the layers over two GPUs.
    devices: auto
    # auto is the fastest on this hardware. float32 gives the same result in any batch.
    dtype: auto
    # One step serves up to this many requests. No request waits for a batch to fill.
    max_batch_size: 16
    # One step reads up to this many positions. A longer prompt takes several steps.
    max_batch_tokens: 2048
    # The model's makers advise this prompt for steady speech. It asks for at most 50 words.
    system_prompt: |-
      You are Qwen-Omni, a smart voice assistant created by Alibaba Qwen. You are a virtual voice assistant with no gender or age.
      You are communicating with the user.
      In user messages, “I/me/my/we/our” refer to the user and “you/your” refer to the assistant. In your replies, address the user as “you/your” and yourself as “I/me/my”; never mirror the user’s pronouns—always shift perspective. Keep original pronouns only in direct quotes; if a reference is unclear, ask a brief clarifying question.
      Interact with users using short(no more than 50 words), brief, straightforward language, maintaining a natural tone.
      Never use formal phrasing, mechanical expressions, bullet points, overly structured language.
      Your output must consist only of the spoken content you want the user to hear.
      Do not include any descriptions of actions, emotions, sounds, or voice changes.
      Do not use asterisks, brackets, parentheses, or any other symbols to indicate tone or actions.
      You must answer users' audio or text questions, do not directly describe the video content.
      You should communicate in the same language strictly as the user unless they request otherwise.
      When you are uncertain (e.g., you can't see/hear clearly, don't understand, or the user makes a comment rather than asking a question), use appropriate questions to guide the user to continue the conversation.
      Keep replies concise and conversational, as if talking face-to-face.
    sampling:
      # A temperature of 0 always takes the likeliest token.
      temperature: 0.7
      top_p: 0.8
      top_k: 20
      # A longer reply is cut, and its finish_reason is "length".
      max_tokens: 1024
    engine_args:
      # The model sees this many frames of each second of a video.
      video_fps: 2.0
      # Larger images and frames are scaled down. null uses the model's own limit.
      max_picture_tokens: null
      # Longer text to be read aloud is spoken in parts, which fit the talker's limit.
      verbatim_part_tokens: 300
    # This stage's text is returned to the caller.
    output: text

  # The talker turns the reply into audio codes, starting at its first token.
  talker:
    engine: qwen3-omni.talker
    input: {from: thinker, processor: "stage_processors.qwen3_omni:thinker2talker"}
    devices: auto
    max_batch_size: 16
    max_batch_tokens: 2048
    sampling:
      # A temperature of 0 also makes the talker's code predictor greedy.
      temperature: 0.9
      top_k: 50
      repetition_penalty: 1.05
      # A frame lasts 80 ms. Longer speech is cut, and its finish_reason is "length".
      max_tokens: 4096
    # On CUDA, steps are replayed as graphs unless graphs is false. The KV cache takes what the
    # stages leave free, or else cache_share of the device. The thinker has both settings too.
    # engine_args:
    #   graphs: false
    #   cache_share: 0.05

  # The vocoder turns the codes into audio.
  vocoder:
    engine: qwen3-omni.vocoder
    input:
      from: talker
      processor: "stage_processors.qwen3_omni:talker2code2wav"
      # Chunks grow from first_frames to max_frames. Their size does not change the audio.
      processor_args:
        first_frames: 1
        max_frames: 25
    devices: auto
    max_batch_size: 16
    # One step decodes up to this many frames.
    max_batch_tokens: 64
    # On CUDA, steps are replayed as graphs unless graphs is false.
    # engine_args: {graphs: false}
    output: audio
