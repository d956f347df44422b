"""A hub on this machine. Every repository on it has the same files and commits."""

import contextlib
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from huggingface_hub import constants


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, self.path.partition("?")[0]
        hub.asked.append(path)
        hub.answers.wait()
        kind, revision, name = (*path.removeprefix("/api/models").split("/", 5)[3:], "", "", "")[:3]
        commit = revision if revision in hub.commits else hub.main
        files = hub.commits[commit]
        listing = [{"type": "file", "path": n, "size": len(files[n]), "oid": "0"} for n in files]
        body = json.dumps(listing).encode() if kind == "tree" else files.get(name, b"")
        status = 200 if body else 404
        if kind == "tree" and not hub.lists:
            status, body = 403, b""
        with contextlib.suppress(ConnectionError):
            self.send_response(status)
            self.send_header("X-Repo-Commit", commit)
            self.send_header("ETag", hashlib.sha1(name.encode() + body).hexdigest())
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.commits, self.files, self.asked, self.lists = {}, {}, [], True
        self.answers = threading.Event()
        self.answers.set()

    def publish(self, changes):
        self.main, self.files = f"{len(self.commits) + 1:040x}", self.files | changes
        self.commits[self.main] = self.files


@contextlib.contextmanager
def mock_hub(cache, monkeypatch):
    with Hub() as server:
        url = f"http://127.0.0.1:{server.server_port}"
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
        monkeypatch.setenv("HF_ENDPOINT", url)
        monkeypatch.setenv("HF_HUB_CACHE", str(cache))
        monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server
        finally:
            server.answers.set()
            server.shutdown()
