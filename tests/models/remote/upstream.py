"""A local server that answers by a script, to show faults that a real one will not on demand."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def delta(finish_reason=None, **delta):
    return {"choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]}


def says(*texts):
    return [*(delta(content=text) for text in texts), delta("stop"), "[DONE]"]


def status(code, body="", **headers):
    def answer(handler):
        handler.send_response(code)
        for name, value in headers.items():
            handler.send_header(name.replace("_", "-"), value)
        handler.end_headers()
        handler.wfile.write((body if isinstance(body, str) else json.dumps(body)).encode())

    return answer


def stall(handler):
    """Send only comments, until the client hangs up."""
    while not handler.server.closing.wait(0.02):
        handler.wfile.write(b": ping\n\n")


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server = self.server
        server.bodies.append(json.loads(self.rfile.read(int(self.headers["content-length"]))))
        server.keys.append(self.headers["authorization"])
        answer = server.script.pop(0)
        try:
            if callable(answer):
                return answer(self)
            status(200, content_type="text/event-stream")(self)
            for event in answer:
                if callable(event):
                    event(self)
                else:
                    data = event if isinstance(event, str) else json.dumps(event)
                    self.wfile.write(f"data: {data}\n\n".encode())
        except ConnectionError:
            server.hung_up.set()

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def upstream():
    """`script` has an answer per request: a `status`, or a list of events and of actions."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.script, server.bodies, server.keys = [], [], []
        server.hung_up, server.closing = threading.Event(), threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()
