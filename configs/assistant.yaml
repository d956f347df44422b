# This pipeline is a voice agent around a model that you already serve. Whisper transcribes, the
# remote model answers, and Kokoro speaks. docs/voice-agent.md has the recipe.
extends: kokoro

# The voice is one of Kokoro's, or a blend. A session may choose another.
voice: af_heart

stages:
  # The listener is the speech recogniser: it turns speech into text.
  listener:
    engine: whisper
    # whisper-small is more accurate, and slower.
    model: openai/whisper-base
    engine_args:
      # Give a code such as en. With null, the language is detected as the caller speaks.
      language: null
    output: transcript

  # Any server with OpenAI's chat API will do. remote.yaml explains the other settings.
  thinker:
    engine: openai
    # Give the server's name for the model. null suits a server that has only one.
    model: null
    input: {from: listener}
    # A session's `instructions` take the place of this prompt.
    system_prompt: You are a helpful voice assistant. Answer in a few short sentences.
    engine_args:
      # llama.cpp listens on port 8080, and Ollama on 11434.
      base_url: http://127.0.0.1:8080/v1
      # Give the name of the variable that holds the key, such as OPENAI_API_KEY, and not the key.
      api_key_env: null
