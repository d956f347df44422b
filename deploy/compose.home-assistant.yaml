# Adds Home Assistant's Wyoming port to compose.yaml:
#   OMNI_SERVE_API_KEY=... WYOMING_ADDRESS=... \
#     docker compose -f deploy/compose.yaml -f deploy/compose.home-assistant.yaml up --detach
#
# Wyoming has no authentication: whoever reaches its port can use the models and the stored voices.
# Inside the container it listens on every address, and Docker publishes it only on WYOMING_ADDRESS.
# That is 127.0.0.1 if Home Assistant runs on this machine, and otherwise this machine's address on
# a network that you trust.
services:
  omni-serve:
    command: [
      serve, --config, voice, --host, 0.0.0.0, --port, "8000", --voices-dir, voices, --require-api-key,
      --wyoming-host, 0.0.0.0, --wyoming-port, "10200",
    ]
    ports: ["${WYOMING_ADDRESS:?choose the address on which Home Assistant may connect}:10200:10200"]
