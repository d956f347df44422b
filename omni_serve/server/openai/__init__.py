"""OpenAI's HTTP routes for speech, chat and transcriptions."""
