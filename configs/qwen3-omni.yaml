# Qwen3-Omni: one checkpoint that reads text, images, audio and video, and answers in text and speech.
# The released weights take about 70 GB. To try the pipeline without them:
#   python scripts/tiny_checkpoint.py qwen3-omni tiny    and then pass    --model tiny
# On one GPU of 80 GB they leave room for about 50 seconds of video. For more, lower video_fps or
# max_picture_tokens, or give the talker and the vocoder another GPU.

model: Qwen/Qwen3-Omni-30B-A3B-Instruct   # a hub id or a folder; each stage loads only its part

voice: ethan                    # the checkpoint's speakers: ethan, chelsie and aiden

# OpenAI's names, for clients that ask for them. null is the voice above.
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
  thinker:                      # writes the reply
    engine: qwen3-omni.thinker
    devices: auto               # cpu, or GPU numbers: "0,1" spreads the layers over two
    dtype: auto                 # the fastest here; float32 gives the same result in any batch
    max_batch_size: 16          # requests in one step; none waits for a batch to fill
    max_batch_tokens: 2048      # positions in one step; a longer prompt is read in pieces
    # The prompt that the model's makers advise for steady speech. It asks for at most 50 words.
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
      temperature: 0.7          # 0 always takes the likeliest token
      top_p: 0.8
      top_k: 20
      max_tokens: 1024          # a longer reply is cut, with finish_reason "length"
    engine_args:
      video_fps: 2.0            # frames a second that the model sees of a video
      max_picture_tokens: null  # scale larger images and frames down; null: the model's own limit
      verbatim_part_tokens: 300 # longer verbatim text is spoken in parts, to fit the talker's limit
    output: text                # returned to the caller

  talker:                       # turns the reply into codes, starting at its first token
    engine: qwen3-omni.talker
    input: {from: thinker, processor: "stage_processors.qwen3_omni:thinker2talker"}
    devices: auto
    max_batch_size: 16
    max_batch_tokens: 2048
    sampling:
      temperature: 0.9          # 0 makes its code predictor greedy too
      top_k: 50
      repetition_penalty: 1.05
      max_tokens: 4096          # frames of 80 ms; longer speech is cut, with finish_reason "length"
    # engine_args:
    #   graphs: false           # on CUDA, steps are replayed as graphs unless you say so
    #   cache_share: 0.05       # of the device's memory, for keys and values; the thinker has one too

  vocoder:                      # turns codes into samples
    engine: qwen3-omni.vocoder
    input:
      from: talker
      processor: "stage_processors.qwen3_omni:talker2code2wav"
      processor_args:           # chunks grow from the one to the other; the audio is the same
        first_frames: 1
        max_frames: 25
    devices: auto
    max_batch_size: 16
    max_batch_tokens: 64        # frames in one step
    # engine_args: {graphs: false}    # on CUDA, steps are replayed as graphs unless you say so
    output: audio
