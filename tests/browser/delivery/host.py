"""A static host on loopback that a test can make misbehave, with made-up packs and sites on it."""

import asyncio
import hashlib
import json
import random
from pathlib import PurePosixPath

from starlette.applications import Starlette
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

from pyweb.host.resources import STATIC
from pyweb.server.static_files import MEDIA_TYPES

SCRIPTS = {
    f"{name}.js": (STATIC / f"{name}.js").read_bytes()
    for name in ("amounts", "download", "python", "packs", "pack-files", "warnings", "storage", "service-worker")
}
SHARD_BYTES = 300_000


def sha256(data):
    return hashlib.sha256(data).hexdigest()


class Host:
    def __init__(self):
        self.app = Starlette(routes=[Route("/{path:path}", self._send)])
        self.reset()

    def reset(self):
        self.files = {}
        self.faults = {}
        """For each path, the faults for its next requests: "cut" to drop the connection, or a response to send."""
        self.requests = []
        self.knows_ranges = True
        self.holding = False
        """While it is set, no shard is sent."""

    def add_pack(self, folder="packs/model/", shards=6, seed=0):
        """Returns the paths of its shards. JavaScript reads no more of a manifest than this."""
        contents = [random.Random(f"{seed} {index}").randbytes(SHARD_BYTES) for index in range(shards)]
        names = [f"{sha256(content)}.safetensors" for content in contents]
        files = {"config.json": json.dumps({"seed": seed}).encode(), **dict(zip(names, contents, strict=True))}
        manifest = {
            "format": "pyweb-pack",
            "name": f"model {seed}",
            "files": {name: {"size": len(content), "sha256": sha256(content)} for name, content in files.items()},
            "shards": [{"file": name} for name in names],
        }
        files["manifest.json"] = json.dumps(manifest).encode()
        self.files |= {folder + name: content for name, content in files.items()}
        return [folder + name for name in names]

    def add_site(self, folder="", version="one", more=()):
        """Adds a site whose page and scripts each report `version`."""
        files = SCRIPTS | {
            "index.html": f"<!doctype html><title>{version}</title>".encode(),
            "late.js": f"export default '{version}';".encode(),
            "worker.js": b"import('./late.js').then((late) => postMessage(late.default));",
        }
        files |= dict(more)
        listing = {"runtime": {}, "files": {name: sha256(content) for name, content in files.items()}}
        files["site.json"] = json.dumps(listing).encode()
        self.files |= {folder + name: content for name, content in files.items()}

    def asked(self, ending=".safetensors"):
        """The path and range of each request so far."""
        return [request for request in self.requests if request[0].endswith(ending)]

    async def _send(self, request):
        path = request.path_params["path"]
        path += "index.html" if path.endswith("/") or not path else ""
        self.requests.append((path, request.headers.get("Range")))
        while self.holding and path.endswith(".safetensors"):
            await asyncio.sleep(0.01)
        fault = self.faults[path].pop(0) if self.faults.get(path) else None
        if isinstance(fault, Response):
            return fault
        if path not in self.files:
            return Response("Not found", 404)

        content = self.files[path]
        start = int(request.headers.get("Range", "bytes=0-")[6:-1]) if self.knows_ranges else 0
        # A long max-age is the worst case for a site that is deployed again.
        headers = {"Content-Length": str(len(content) - start), "Cache-Control": "max-age=3600"}
        if start:
            headers["Content-Range"] = f"bytes {start}-{len(content) - 1}/{len(content)}"

        async def body():
            yield content[start : len(content) // 2 if fault else None]
            if fault:
                await asyncio.sleep(0.3)  # A browser drops what it has not yet handed to the page.
                raise ConnectionAbortedError

        return StreamingResponse(body(), 206 if start else 200, headers, MEDIA_TYPES.get(PurePosixPath(path).suffix))
