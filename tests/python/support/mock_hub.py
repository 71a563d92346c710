"""A Hub on the loopback address, which serves folders and remembers what it sent."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse

_ROUTE = re.compile(r"(/api/models)?/([^/]+/[^/]+)(?:/(revision|tree|resolve)/([^/]+)/?(.*))?")


def _sha1(data):
    return hashlib.sha1(data).hexdigest()


class MockHub:
    def __init__(self):
        self.folders, self.tokens = {}, {}
        self.requests, self.whole_files = [], []
        self.serves_ranges = True

    def add(self, name, folder, revision="main", token=None):
        """Gives the commit."""
        commit = _sha1(f"{name} {revision}".encode())
        self.folders[name, revision] = self.folders[name, commit] = commit, folder
        self.tokens[name] = token
        return commit

    def weights_sent(self):
        return [name for name in self.whole_files if name.endswith(".safetensors")]

    def respond(self, method, path, headers):
        self.requests.append(path)
        match = _ROUTE.fullmatch(unquote(urlparse(path).path))
        _, name, action, revision, file = match.groups() if match else [None] * 5
        token = self.tokens.get(name)
        if name not in self.tokens or (token and headers["authorization"] != f"Bearer {token}"):
            return 401, {"X-Error-Code": "RepoNotFound"}, b""
        if (name, revision or "main") not in self.folders:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        commit, folder = self.folders[name, revision or "main"]
        files = {str(p.relative_to(folder)): p for p in sorted(folder.rglob("*")) if p.is_file()}
        if action == "resolve":
            return self._file(method, file, files[file].read_bytes(), commit, headers["range"])
        if action == "tree":
            body = [
                {"type": "file", "path": n, "size": p.stat().st_size, "oid": _sha1(p.read_bytes())}
                for n, p in files.items()
            ]
        else:
            body = {"id": name, "sha": commit, "siblings": [{"rfilename": n} for n in files]}
        return 200, {}, json.dumps(body).encode()

    def _file(self, method, name, data, commit, wanted):
        headers = {"X-Repo-Commit": commit, "ETag": f'"{_sha1(data)}"'}
        if wanted:
            first, last = map(int, re.findall(r"\d+", wanted))
            return (206, headers, data[first : last + 1]) if self.serves_ranges else (416, {}, b"")
        if method == "GET":
            self.whole_files.append(name)
        return 200, headers, data


@contextmanager
def serving(hub):
    """Gives its address."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, headers, body = hub.respond(self.command, self.path, self.headers)
            self.send_response(status)
            for key, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(key, value)
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
