"""The browser's files and its device's faults, in a real Pyodide, on a site that lives under a sub-path."""

import hashlib
import random
from collections import Counter

import pytest
from starlette.applications import Starlette
from starlette.responses import Response, StreamingResponse
from starlette.routing import Mount, Route

from pyweb.engine import device_check, probes
from pyweb.host.cpu import NumpyDevice
from pyweb.loader import open_pack
from pyweb.server.chromium import hosted
from pyweb.server.http import create_app
from tests.browser.harness import finish
from tests.support import TINY
from tools.common.driven_python import Python

CONTENT = random.Random(0).randbytes(3 << 20)
CONTENT_SHA256 = hashlib.sha256(CONTENT).hexdigest()
FLIPPED = bytes([CONTENT[0] ^ 1]) + CONTENT[1:]
LARGE = 64 << 20

# No test can really fill the GPU, so the next error scope reports it, as WebGPU would.
WATCH_DEVICES = """() => {
  const { createBuffer, popErrorScope, destroy } = GPUDevice.prototype;
  const [open, full] = [new Set(), new WeakSet()];
  window.gpu = { open, lose: () => open.forEach((one) => destroy.call(one)), fill: () => open.forEach(full.add, full) };
  GPUDevice.prototype.createBuffer = function (descriptor) {
    open.add(this);
    return createBuffer.call(this, descriptor);
  };
  GPUDevice.prototype.popErrorScope = function () {
    const error = popErrorScope.call(this);
    return full.delete(this) ? Promise.resolve(new GPUOutOfMemoryError("full")) : error;
  };
  GPUDevice.prototype.destroy = function () {
    open.delete(this);
    destroy.call(this);
  };
}"""


@pytest.fixture(scope="module")
def site():
    asked = Counter()

    async def cut_short():
        yield CONTENT[: 1 << 20]
        raise ConnectionAbortedError

    def file(request):
        name = request.path_params["name"]
        asked[name] += 1
        if name == "cut" or (name == "cut-once" and asked[name] == 1):
            return StreamingResponse(cut_short(), headers={"Content-Length": str(len(CONTENT))})
        if name == "flipped" or (name == "flipped-once" and asked[name] == 1):
            return Response(FLIPPED, headers={"Cache-Control": "max-age=3600"})
        if name == "portal":
            return Response("\n<!DOCTYPE html><title>Sign in</title>", media_type="text/html")
        if name == "large":
            return Response(bytes(LARGE))
        return Response(CONTENT) if name in ("whole", "cut-once", "flipped-once", "a b#?%") else Response("", 404)

    pack = finish(open_pack(TINY / "llama", "f16"))
    app = Starlette(routes=[Route("/sub/path/files/{name}", file), Mount("/sub/path", create_app([pack]))])
    with hosted(app) as url:
        yield url + "sub/path/"


@pytest.fixture(scope="module")
def python(browser, site):
    python = Python(browser.new_page(), site)
    python.run("import hashlib\nfrom pyweb import errors, host\nfiles = host.open_folder('files')\nresult = None")
    python.page.evaluate(WATCH_DEVICES)
    return python


def test_locations_start_from_the_site_root(python, site):
    locations = [".", "packs/x", "packs/x/", "/top", "http://127.0.0.1:1/pack?key=1"]
    found = python.run("result = [host.open_folder(each).location for each in locations]", locations=locations)
    top = site.removesuffix("sub/path/") + "top/"
    assert found == [site, site + "packs/x/", site + "packs/x/", top, "http://127.0.0.1:1/pack/?key=1"]


def test_a_file_arrives_whole_with_progress_and_can_be_sliced(python):
    code = """
arrived = []
blob = await files.fetch("whole", sha256=sha256, on_bytes=arrived.append)
piece = blob.slice(1000, 2000).slice(10, 14)
result = blob.size, arrived, piece.size, piece.read().hex(), piece.handle.buffer == blob.handle.buffer
"""
    size, arrived, piece_size, piece, is_view = python.run(code, sha256=CONTENT_SHA256)
    assert size == arrived[-1] == len(CONTENT)
    assert len(arrived) > 1 and arrived == sorted(arrived)
    assert (piece_size, piece, is_view) == (4, CONTENT[1010:1014].hex(), True)


@pytest.mark.parametrize("name", ["cut-once", "flipped-once", "a b#?%"])
def test_a_passing_fault_or_an_odd_name_still_gives_the_file(python, name):
    code = "result = hashlib.sha256((await files.fetch(name, sha256=sha256)).read()).hexdigest()"
    assert python.run(code, name=name, sha256=CONTENT_SHA256) == CONTENT_SHA256


@pytest.mark.parametrize(
    ("name", "sha256", "cause"),
    [
        ("absent", None, "404"),
        ("portal", None, "a web page"),
        ("portal", CONTENT_SHA256, "a web page"),
        ("flipped", CONTENT_SHA256, "SHA-256"),
        ("cut", None, "network error"),
    ],
)
def test_a_lasting_fault_is_one_line_that_names_the_url(python, site, name, sha256, cause):
    code = """
try:
    await files.fetch(name, sha256=sha256)
    result = "no error"
except errors.LoadError as error:
    result = str(error)
"""
    message = python.run(code, name=name, sha256=sha256)
    assert f"{site}files/{name}" in message and cause in message and "\n" not in message


def test_a_large_file_leaves_the_wasm_heap_alone(python):
    heap = "pyodide._module.HEAPU8.length"
    before = python.page.evaluate(heap)
    assert python.run("result = (await files.fetch('large')).slice(4, stop).size", stop=LARGE) == LARGE - 4
    assert python.page.evaluate(heap) == before < LARGE


@pytest.mark.parametrize(("fault", "cause"), [("lose", "the GPU was lost"), ("fill", "the GPU is out of memory")])
def test_a_device_that_fails_mid_load_or_mid_answer_is_an_error_and_is_closed(python, fault, cause):
    code = """
import js, pyweb
fail, messages = getattr(js.gpu, fault), []
try:
    await pyweb.load("llama", progress=lambda stage, done, total: stage == "weights" and done and fail())
except pyweb.DeviceError as error:
    messages.append(str(error))
async with await pyweb.load("llama") as model:
    try:
        async for piece in model.stream("1", raw=True, temperature=0, max_tokens=200):
            fail()
    except pyweb.DeviceError as error:
        messages.append(str(error))
result = messages, js.gpu.open.size
"""
    messages, left_open = python.run(code, fault=fault)
    assert ([message[: len(cause)] for message in messages], left_open) == ([cause, cause], 0)


def test_loading_and_closing_again_leaves_nothing_behind(python):
    code = """
import gc, js, pyweb
await (await pyweb.load("llama")).close()
gc.collect()
result = js.gpu.open.size, len(gc.get_objects()), js.pyodide._module.HEAPU8.length
"""
    first, second = python.run(code), python.run(code)
    assert first[0] == second[0] == 0 and second[1] <= first[1] and second[2] == first[2]


def test_a_pack_that_finds_no_room_is_read_whole_and_python_logs_why(python, site):
    python.page.evaluate("import('./storage.js').then((storage) => storage.deleteStored())")
    limit = {"origin": site.removesuffix("/sub/path/"), "quotaSize": 50_000}
    python.page.context.new_cdp_session(python.page).send("Storage.overrideQuotaForOrigin", limit)
    code = """
import io, logging
from pyweb.engine import device_check, probes
from pyweb.host.cpu import NumpyDevice
from pyweb.loader import open_pack
logging.basicConfig(stream=(log := io.StringIO()))
pack = await open_pack("packs/llama/")
result = {piece.name async for piece in pack.slices()} == set(pack.tensors), log.getvalue()
"""
    is_whole, log = python.run(code)
    assert is_whole and log.count("it has no room") == 1


def test_a_first_load_checks_the_gpu_and_outlives_a_shader_that_does_not_compile(python):
    """The software adapter stands in for a hardware GPU whose compiler rejects subgroups."""
    code = """
from dataclasses import replace
from pyweb.engine import device_check, probes
from pyweb.weights.formats import Q8
device = await host.open_device("gpu")
device.capabilities, compile = replace(device.capabilities, kind="hardware"), device.compile
device.compile = lambda name, source, writable: compile(name, source.replace("subgroupShuffleXor", "absent"), writable)
probe, *_ = probes.product_probes(Q8)
result = [device.capabilities.subgroup_size]
await device_check.verify(device, [probe._replace(steps=probe.steps[:1])])
result.append(device.capabilities.subgroup_size)
device.close()
"""
    before, after = python.run(code)
    assert before > after == 0


def test_every_probe_has_a_reference_in_a_tab(python):
    code = """
from pyweb.engine import device_check, probes
from pyweb.host.cpu import NumpyDevice
every = probes.every_probe(hardware=True)
result = [float(abs(each).sum()) for probe in every for each in await device_check._run(NumpyDevice(), probe, set())]
"""
    every = probes.every_probe(hardware=True)
    native = [abs(each).sum() for probe in every for each in finish(device_check._run(NumpyDevice(), probe, set()))]
    assert python.run(code) == pytest.approx(native, rel=1e-4)
