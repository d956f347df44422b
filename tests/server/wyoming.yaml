extends: voice
voices: {german: de_DE-thorsten-medium}
limits: {max_media_seconds: 10}
supervision: {max_restarts: 1}
stages:
  thinker: null
  talker: {input: {from: null}}
