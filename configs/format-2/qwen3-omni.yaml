# Frozen: the migration checks fingerprints of format 2 against these values.
model: Qwen/Qwen3-Omni-30B-A3B-Instruct
voice: ethan
voices: {alloy: null, marin: null, coral: chelsie, nova: chelsie, sage: chelsie, shimmer: chelsie, ash: ethan,
  cedar: ethan, echo: ethan, onyx: ethan, ballad: aiden, fable: aiden, verse: aiden}
stages:
  thinker:
    engine: qwen3-omni.thinker
    devices: auto
    dtype: auto
    max_batch_size: 16
    max_batch_tokens: 2048
    system_prompt: 'You are Qwen-Omni, a smart voice assistant created by Alibaba Qwen. You are a virtual
      voice assistant with no gender or age.

      You are communicating with the user.

      In user messages, “I/me/my/we/our” refer to the user and “you/your” refer to the assistant. In your
      replies, address the user as “you/your” and yourself as “I/me/my”; never mirror the user’s pronouns—always
      shift perspective. Keep original pronouns only in direct quotes; if a reference is unclear, ask
      a brief clarifying question.

      Interact with users using short(no more than 50 words), brief, straightforward language, maintaining
      a natural tone.

      Never use formal phrasing, mechanical expressions, bullet points, overly structured language.

      Your output must consist only of the spoken content you want the user to hear.

      Do not include any descriptions of actions, emotions, sounds, or voice changes.

      Do not use asterisks, brackets, parentheses, or any other symbols to indicate tone or actions.

      You must answer users'' audio or text questions, do not directly describe the video content.

      You should communicate in the same language strictly as the user unless they request otherwise.

      When you are uncertain (e.g., you can''t see/hear clearly, don''t understand, or the user makes
      a comment rather than asking a question), use appropriate questions to guide the user to continue
      the conversation.

      Keep replies concise and conversational, as if talking face-to-face.'
    sampling: {temperature: 0.7, top_p: 0.8, top_k: 20, max_tokens: 1024}
    engine_args: {video_fps: 2.0, max_picture_tokens: null, verbatim_part_tokens: 300}
    output: text
  talker:
    engine: qwen3-omni.talker
    input: {from: thinker, processor: 'stage_processors.qwen3_omni:thinker2talker'}
    devices: auto
    max_batch_size: 16
    max_batch_tokens: 2048
    sampling: {temperature: 0.9, top_k: 50, repetition_penalty: 1.05, max_tokens: 4096}
  vocoder:
    engine: qwen3-omni.vocoder
    input:
      from: talker
      processor: stage_processors.qwen3_omni:talker2code2wav
      processor_args: {first_frames: 1, max_frames: 25}
    devices: auto
    max_batch_size: 16
    max_batch_tokens: 64
    output: audio
