# OMNI_SERVE_API_KEY=... docker compose -f deploy/compose.yaml up --detach
# compose.home-assistant.yaml adds the port for Home Assistant.
x-omni-serve: &omni-serve
  build:
    context: ..
    dockerfile: deploy/Dockerfile
    target: cpu                 # or cuda, with the next line
  # gpus: all
  init: true
  volumes: ["data:/data"]

services:
  download:
    <<: *omni-serve
    command: [download, --config, voice]

  omni-serve:
    <<: *omni-serve
    command: [serve, --config, voice, --host, 0.0.0.0, --port, "8000", --voices-dir, voices, --require-api-key]
    depends_on:
      download: {condition: service_completed_successfully}
    environment:
      OMNI_SERVE_API_KEY: ${OMNI_SERVE_API_KEY:?choose a key for the clients}
      HF_HUB_OFFLINE: "1"
    ports: ["8000:8000"]
    restart: unless-stopped
    stop_grace_period: 45s      # longer than supervision.drain_seconds

volumes:
  data:
