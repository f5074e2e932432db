"""An export with packages from the real index and from a mirror of Pyodide's distribution, in Chromium."""

import json

from pyweb.server.packages.package import ENVIRONMENT
from tests.browser.harness import PATIENCE_MS
from tests.browser.static_host import static_host
from tests.cli.support import pyweb
from tests.server.support import WASM, archive, wheel, write, write_lock

SCRIPT = """
# /// script
# dependencies = ["pyweb", "pydantic", "linked"]
# ///
import pydantic
import pyweb
import linked, moved

class Booking(pydantic.BaseModel):
    guests: int

@pyweb.expose
def report():
    import on_the_path
    from packaging.markers import default_environment
    try:
        Booking(guests="many")
    except pydantic.ValidationError as error:
        refusal = error.errors()[0]["type"]
    return [Booking(guests="3").guests, refusal, linked.ask(), default_environment()]
"""
PAGE = '<script type="module">import * as pyweb from "./pyweb.js"; window.pyweb = pyweb;</script>'
START = "async () => { const all = []; await pyweb.start({ onProgress: (each) => all.push(each) }); return all }"
LINKED = """
import ctypes, pathlib, numpy
ask = ctypes.CDLL(str(pathlib.Path(__file__).with_name("ask.so"))).ask
"""


def side_module(name, body, imports=b"", needs=b""):
    """A wasm library with one function that returns an integer. It may import one function from the library `needs`."""

    def sized(data):
        return bytes([len(data)]) + data

    linking = b"\1" + sized(bytes(4)) + (b"\2" + sized(b"\1" + sized(needs)) if needs else b"")
    sections = {
        0: sized(b"dylink.0") + linking,
        1: b"\1\x60\0\1\x7f",
        2: b"\1" + sized(b"env") + sized(imports) + b"\0\0" if imports else b"\0",
        3: b"\1\0",
        7: b"\1" + sized(name) + b"\0" + bytes([bool(imports)]),
        10: b"\1" + sized(b"\0" + body + b"\x0b"),
    }
    return b"\0asm\1\0\0\0" + b"".join(bytes([kind]) + sized(data) for kind, data in sections.items())


def test_offline_an_export_runs_pydantic_and_a_build_that_links_to_a_library(page, tmp_path):
    mirror = tmp_path / "mirror"
    return_42, call_the_import = b"\x41\x2a", b"\x10\0"
    archive(mirror / "libanswer-1.zip", {"libanswer.so": side_module(b"answer", return_42)})
    files = {"linked.py": LINKED, "ask.so": side_module(b"ask", call_the_import, b"answer", b"libanswer.so")}
    wheel(mirror, "linked-1", "numpy>=2", tag=WASM, files=files)
    write_lock(mirror, {"linked": ["libanswer", "numpy"]})
    files = {"mine-1.data/purelib/moved.py": "", "mine.pth": "more", "more/on_the_path.py": ""}
    mine = wheel(tmp_path, "mine-1", "packaging", files=files)
    write(tmp_path, {"app.py": SCRIPT, "page.html": PAGE})
    flags = ["--script", tmp_path / "app.py", "--page", tmp_path / "page.html"]
    with static_host(tmp_path) as url:
        flags += ["--package", f"mine @ {url}{mine.name}"]
        exported = pyweb(
            "export", tmp_path / "public/app", *flags, environment={"PYWEB_PYODIDE_MIRROR": url + "mirror"}
        )
    assert exported.returncode == 0, exported.stderr

    page.set_default_timeout(PATIENCE_MS)
    with static_host(tmp_path / "public") as url:
        page.goto(url + "app/")
        assert page.evaluate("import('./storage.js').then((storage) => storage.workOffline())")
    page.reload()
    events = page.evaluate(START)
    assert page.evaluate("pyweb.call('report')") == [3, "int_parsing", 42, ENVIRONMENT]

    site = json.loads((tmp_path / "public/app/site.json").read_text("utf-8"))
    paths = [*site["runtime"]["sizes"], *site["application"]["packages"]]
    size = sum((tmp_path / "public/app" / path).stat().st_size for path in paths)
    assert [(each["done"], each["total"]) for each in events if each["stage"] == "runtime"][-1] == (size, size)
