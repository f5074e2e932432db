"""Checkpoints, packs and loopback servers for these tests."""

import asyncio
import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
import safetensors

from pyweb.errors import LoadError
from pyweb.results import no_progress
from pyweb.sources import open_pack, save_pack

DATA = Path(__file__).parents[1] / "data"
HTML = b"<!DOCTYPE html><html><body>Sign in to the guest network</body></html>"


def load(source, quant="auto", progress=no_progress):
    return asyncio.run(open_pack(source, quant, progress))


def save(source, out, quant="auto", progress=no_progress):
    return asyncio.run(save_pack(source, out, quant, progress))


def slices_of(pack, progress=no_progress):
    async def collect():
        return [piece async for piece in pack.slices(progress)]

    return asyncio.run(collect())


def decoded(pack):
    parts = {name: [] for name in pack.tensors}
    for piece in slices_of(pack):
        planes = {
            name: np.frombuffer(blob.read(), np.uint8).reshape(piece.rows, -1) for name, blob in piece.planes.items()
        }
        parts[piece.name].append(pack.tensors[piece.name].format.decode(planes))
    return {name: np.concatenate(rows).reshape(pack.tensors[name].shape) for name, rows in parts.items()}


def checkpoint_tensors(folder):
    """As the safetensors library finds them, in f32."""
    tensors = {}
    for name, tensor in safetensors.deserialize((folder / "model.safetensors").read_bytes()):
        if tensor["dtype"] == "BF16":
            halves = np.frombuffer(tensor["data"], "<u2")
            values = np.stack([np.zeros_like(halves), halves], axis=1).view("<f4")
        else:
            values = np.frombuffer(tensor["data"], {"F16": "<f2", "F32": "<f4"}[tensor["dtype"]])
        tensors[name] = values.astype(np.float32).reshape(tensor["shape"])
    return tensors


@contextmanager
def editing(path):
    value = json.loads(path.read_text())
    yield value
    path.write_text(json.dumps(value))


@contextmanager
def refused(match, kind=LoadError):
    with pytest.raises(kind, match=match) as caught:
        yield
    assert "\n" not in str(caught.value)


def flip_last_byte(path):
    data = bytearray(path.read_bytes())
    data[-1] ^= 1
    path.write_bytes(data)


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def shard_of(pack):
    return Path(pack.folder.location, pack.manifest.shards[0].file)


class Server(ThreadingHTTPServer):
    """Serves `files` by path, with ranges. `publish` adds a repository as the Hub would present it."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files, self.headers, self.requests = {}, {}, []
        self.refusals = {}
        """For a path's beginning: a status, and the Hub's code for the error."""
        self.mishaps = {}
        """For a path: what its next GETs suffer, each `cut`, `flip`, `html` or `drop`."""
        self.gone, self.ranges = False, True
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def host(self, folder, prefix="/pack/"):
        self.files |= {prefix + name: data for name, data in contents(folder).items()}
        return self.url + prefix

    def publish(self, name, folder):
        files = contents(folder)
        commit = hashlib.sha1(b"".join(files.values())).hexdigest()
        info = {"id": name, "sha": commit, "siblings": [{"rfilename": file} for file in files]}
        self.files[f"/api/models/{name}"] = json.dumps(info).encode()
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
        server, path = self.server, self.path.partition("?")[0]
        start = int(self.headers.get("Range", "bytes=0-").removeprefix("bytes=").partition("-")[0])
        server.requests.append((self.command, path, start))
        mishap = server.mishaps[path].pop(0) if self.command == "GET" and server.mishaps.get(path) else None
        if server.gone or mishap == "drop":
            return
        refusal = next((refusal for prefix, refusal in server.refusals.items() if path.startswith(prefix)), None)
        if refusal or path not in server.files:
            status, code = refusal or ((401, "RepoNotFound") if path.startswith("/api/") else (404, "EntryNotFound"))
            self.answer(status, {"X-Error-Code": code}, b"")
            return
        data = HTML if mishap == "html" else server.files[path]
        if mishap == "flip":
            data = data[:-1] + bytes([data[-1] ^ 1])
        headers = server.headers.get(path, {})
        if start and server.ranges:
            headers = headers | {"Content-Range": f"bytes {start}-{len(data) - 1}/{len(data)}"}
            self.answer(206, headers, data[start:], mishap == "cut")
        else:
            self.answer(200, headers, data, mishap == "cut")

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
