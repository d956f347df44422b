extends: tiny.yaml
limits: {max_media_bytes: 3000000, max_body_bytes: 5000000, max_media_seconds: 60}
supervision: {max_restarts: 1}
stages:
  listener: {engine: whisper, output: transcript}
  thinker:
    input: {from: listener}
