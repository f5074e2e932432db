"""A precompiled runtime, as `serve` makes where pyodide-build is installed. Python then starts in half the time.

pyodide-build needs Python 3.14, so here Pyodide compiles its own modules, and only those that a page imports.
"""

import base64
import shutil
import zipfile

from pyweb.loader import open_pack
from pyweb.server import precompile
from pyweb.server.chromium import hosted
from pyweb.server.http import create_app
from pyweb.server.runtime import fetch_runtime
from pyweb.server.wheels import zip_of
from tests.browser.harness import finish
from tests.support import TINY
from tools.common.driven_python import Python

COMPILE_WHAT_IS_IMPORTED = """
import base64, importlib.util, marshal, sys
import pyweb.loader, pyweb.page.calls, pyweb.page.chat, pyweb.tab.resolve
result = {}
for module in list(sys.modules.values()):
    spec = getattr(module, "__spec__", None)
    if spec and str(spec.origin).endswith(".py") and not spec.name.startswith("pyweb"):
        path = spec.origin.rpartition("site-packages/")[2].rpartition(".zip/")[2]
        bytecode = importlib.util.MAGIC_NUMBER + bytes(12) + marshal.dumps(spec.loader.get_code(spec.name))
        result[path] = base64.b64encode(bytecode).decode()
"""


def precompile_into(folder, browser):
    runtime = fetch_runtime()
    with hosted(create_app([finish(open_pack(TINY / "llama", "f16"))], runtime)) as url, browser.new_page() as page:
        compiled = Python(page, url).run(COMPILE_WHAT_IS_IMPORTED)
    draft = shutil.copytree(runtime, folder / "draft", dirs_exist_ok=True)
    for path in [*draft.glob("*.whl"), *draft.glob("*.zip")]:
        with zipfile.ZipFile(path) as archive:
            members = {
                name: archive.read(name) for name in archive.namelist() if not precompile._NEVER_RUN.search(name)
            }
        for name in sorted(members.keys() & compiled.keys()):
            del members[name]
            members[name + "c"] = base64.b64decode(compiled[name])
        path.write_bytes(zip_of(members))
    return draft.rename(folder / precompile._name(runtime, draft))
