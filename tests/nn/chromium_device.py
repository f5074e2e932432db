"""A device in Chromium, driven from the test's process, so that every kernel test also meets the Tint compiler."""

import asyncio
import base64
import itertools

from pyweb.host.protocols import Capabilities
from pyweb.host.resources import STATIC

# Runs calls on static/gpu.js. Python names each result in advance, so that it need not wait for it.
BRIDGE = """async (features) => {
  const device = await (await import("./gpu.js")).openDevice(features);
  const named = new Map();
  const get = (name) => named.get(name);
  const calls = {
    allocate: (name, size) => void named.set(name, device.allocate(size)),
    free: (buffer) => device.free(get(buffer)),
    write: (buffer, offset, data) => device.write(get(buffer), offset, Uint8Array.fromBase64(data)),
    copy: (source, target, size) => device.copy(get(source), get(target), size),
    compile: async (name, ...shader) => void named.set(name, await device.compile(...shader)),
    link: (name, dispatches) => void named.set(name, device.link(JSON.stringify(
      dispatches.map(([pipeline, buffers, grid]) => [get(pipeline), buffers.map(get), grid])))),
    submit: (programs) => device.submit(...programs.map(get)),
    read: async (buffer, size, after) => (await device.read(get(buffer), size, ...after.map(get))).toBase64(),
  };
  globalThis.run = async (batch) => {
    let result;
    for (const [call, ...args] of batch) result = await calls[call](...args);
    return result;
  };
  return device.capabilities;
}"""


class ChromiumDevice:
    def __init__(self, page, capabilities):
        self.capabilities = capabilities
        self._page = page
        self._names = itertools.count(1)
        self._batch = []
        self._in_order = asyncio.Lock()

    @classmethod
    async def open(cls, browser, features):
        page = await browser.new_page()
        # Playwright answers these itself. WebGPU only needs the origin to be a secure one.
        await page.route("**/", lambda route: route.fulfill(content_type="text/html", body=""))
        await page.route("**/gpu.js", lambda route: route.fulfill(path=STATIC / "gpu.js"))
        await page.goto("http://localhost/")
        return cls(page, Capabilities(**await page.evaluate(BRIDGE, features)))

    def allocate(self, size):
        return self._make("allocate", size)

    def free(self, buffer):
        self._batch.append(["free", buffer])

    def write(self, buffer, offset, data):
        data = data if isinstance(data, bytes) else data.read()
        self._batch.append(["write", buffer, offset, base64.b64encode(data).decode()])

    def copy(self, source, target, size):
        self._batch.append(["copy", source, target, size])

    async def compile(self, name, source, writable):
        return self._make("compile", name, source, list(writable))

    def link(self, dispatches):
        return self._make("link", [[each.pipeline, list(each.buffers), list(each.grid)] for each in dispatches])

    def submit(self, programs):
        self._batch.append(["submit", list(programs)])

    def read(self, buffer, size, after=()):
        batch, self._batch = [*self._batch, ["read", buffer, size, list(after)]], []

        async def send():
            async with self._in_order:
                return base64.b64decode(await self._page.evaluate("(batch) => run(batch)", batch))

        return asyncio.ensure_future(send())

    def close(self):
        """The page goes with its browser."""

    def _make(self, call, *arguments):
        name = next(self._names)
        self._batch.append([call, name, *arguments])
        return name
