"""A web app whose visitors talk to omni-serve. It holds the API key, and its page gets secrets.

omni-serve serve --config voice --cors-origin http://127.0.0.1:3000
OPENAI_BASE_URL=http://127.0.0.1:8000/v1 OPENAI_API_KEY=KEY python examples/call.py
"""

import argparse
import json
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from openai import OpenAI

PAGE = Path(__file__).with_name("call.html")
client = OpenAI()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        self.reply("text/html; charset=utf-8", PAGE.read_bytes())

    def do_POST(self) -> None:
        # A real app checks here that its visitor has signed in.
        secret = client.realtime.client_secrets.create(
            expires_after={"anchor": "created_at", "seconds": 60},
            session={"type": "realtime", "instructions": "You answer the phone at a bakery."},
        )
        url = str(client.base_url).replace("http", "ws", 1) + "realtime"
        self.reply("application/json", json.dumps({"url": url, "secret": secret.value}).encode())

    def reply(self, content_type: str, body: bytes) -> None:
        self.send_response(200)
        self.send_header("Content-Type", content_type)
        self.end_headers()
        self.wfile.write(body)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--port", type=int, default=3000)
    server = ThreadingHTTPServer(("127.0.0.1", parser.parse_args().port), Handler)
    print(f"Open http://127.0.0.1:{server.server_port}", flush=True)
    server.serve_forever()
