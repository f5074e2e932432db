"""A loopback server that stands in for a pack's host or the Hub, and fails on request."""

import hashlib
import json
import socket
import struct
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

from tests.weights.support import contents

HTML = b"<!DOCTYPE html><html><body>Sign in to the guest network</body></html>"


class Server(ThreadingHTTPServer):
    """Serves `files` by path, with ranges. `publish` adds a repository as the Hub would present it."""

    def __init__(self, tls=None):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.files, self.headers, self.requests = {}, {}, []
        self.logins = set()
        """The `Authorization` headers received."""
        self.refusals = {}
        """For a path prefix: a status, the Hub's code for the error, and perhaps its message."""
        self.mishaps = {}
        """For a path: its next GETs' faults: `cut`, `reset`, `flip`, `html`, `drop`, `padded`, or (status, headers)."""
        self.gone, self.ranges = False, True
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def host(self, folder, prefix="/pack/"):
        self.files |= {prefix + name: data for name, data in contents(folder).items()}
        return self.url + prefix

    def publish(self, name, folder, tag=None):
        """Makes the folder the newest commit, and returns the path of its files."""
        files = contents(folder)
        commit = hashlib.sha1(b"".join(files.values())).hexdigest()
        info = {"id": name, "sha": commit, "siblings": [{"rfilename": file} for file in files]}
        for revision in "", f"/revision/{commit}", f"/revision/{tag or 'main'}":
            self.files[f"/api/models/{name}{revision}"] = json.dumps(info).encode()
        prefix = f"/{name}/resolve/{commit}/"
        self.host(folder, prefix)
        for file, data in files.items():
            digest = hashlib.sha256(data) if file.endswith((".safetensors", ".gguf")) else hashlib.sha1(data)
            self.headers[prefix + file] = {"X-Repo-Commit": commit, "ETag": f'"{digest.hexdigest()}"'}
        return prefix

    def fetched(self, ending):
        return [start for method, path, start in self.requests if method == "GET" and path.endswith(ending)]


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server, path = self.server, unquote(self.path.partition("?")[0])
        start = int(self.headers.get("Range", "bytes=0-").removeprefix("bytes=").partition("-")[0])
        stop = self.headers.get("Range", "").partition("-")[2]
        method = "PEEK" if stop else self.command  # Only a header is read by a closed range.
        server.requests.append((method, path, start))
        server.logins.add(self.headers["Authorization"])
        mishap = server.mishaps[path].pop(0) if method == "GET" and server.mishaps.get(path) else None
        if server.gone or mishap == "drop":
            return
        if isinstance(mishap, tuple):
            self.answer(*mishap, b"")
            return
        refusal = next((refusal for prefix, refusal in server.refusals.items() if path.startswith(prefix)), None)
        if refusal or path not in server.files:
            status, code, *message = refusal or (
                (401, "RepoNotFound") if path.startswith("/api/") else (404, "EntryNotFound")
            )
            self.answer(status, {"X-Error-Code": code, "X-Error-Message": "".join(message)}, b"")
            return
        data = HTML if mishap == "html" else server.files[path]
        if mishap == "flip":
            data = data[:-1] + bytes([data[-1] ^ 1])
        if mishap == "padded":
            data += bytes(1000)
        headers, cut = server.headers.get(path, {}), mishap in ("cut", "reset")
        if stop and server.ranges:
            self.answer(206, headers, data[start : int(stop) + 1])
        elif start and server.ranges:
            headers = headers | {"Content-Range": f"bytes {start}-{len(data) - 1}/{len(data)}"}
            self.answer(206, headers, data[start:], cut)
        else:
            self.answer(200, headers, data, cut)
        if mishap == "reset":
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.rfile.close()
            self.connection.close()

    do_HEAD = do_GET

    def answer(self, status, headers, body, cut=False):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[: len(body) // 2] if cut else body)

    def log_message(self, *args):
        pass
