"""Our wheel in somebody else's Pyodide: a bare page on another origin, and JupyterLite.

It is installed, and the model loaded, by the example in docs/notebooks.md.
"""

import hashlib
import json
import re
import shutil
import subprocess
import sys
from types import SimpleNamespace
from urllib.parse import urlencode
from urllib.request import urlopen

import pytest
from packaging.utils import canonicalize_name
from playwright.sync_api import expect

from pyweb.server.pins import JINJA, MARKUPSAFE, NUMPY, PYODIDE, PYODIDE_PYTHON, TOKENIZERS
from pyweb.server.runtime import ensure_runtime, fetch_runtime
from pyweb.server.wheels import build_wheel, own_wheel
from tests.browser.harness import PATIENCE_MS, manual_example, serving
from tests.browser.static_host import static_host
from tests.cli.support import MODEL, result_of
from tests.support import SMOLLM, TINY, altered
from tools.common.hub import Hub

WORKER = """
import { loadPyodide } from "./pyodide/pyodide.mjs";
const ready = loadPyodide({ packages: ["micropip"] });
onmessage = ({ data }) =>
  ready.then((python) => python.runPythonAsync(data)).then(postMessage, (e) => postMessage(`${e}`));
"""
RUN = "code => new Promise((resolve) => { worker.onmessage = ({ data }) => resolve(data); worker.postMessage(code); })"
RUN_HERE = """async (code) => {
  const { loadPyodide } = await import(new URL("pyodide/pyodide.mjs", location).href);
  return (await loadPyodide({ packages: ["micropip"] })).runPythonAsync(code);
}"""
PACK = "packs/smollm2-135m-instruct/"
FROM_THE_CDN = f"https://cdn.jsdelivr.net/npm/{TOKENIZERS.name}@{TOKENIZERS.version}/dist/tokenizers.min.mjs"


def download(folder, *requirements):
    target = ["--no-deps", "--only-binary=:all:", f"--python-version={PYODIDE_PYTHON}", f"--dest={folder}"]
    subprocess.run([sys.executable, "-m", "pip", "download", *target, *requirements], check=True, capture_output=True)


def write_distribution(folder, runtime):
    """Pyodide, with micropip, MarkupSafe and what JupyterLite needs in its lock file, as the full distribution has."""
    folder.mkdir()
    for name in PYODIDE.files:
        shutil.copy(runtime / name, folder)
    lock = json.loads((folder / "pyodide-lock.json").read_text("utf-8"))
    packages = lock["packages"]
    names = ["micropip", "ipython", "jedi"]
    for name in names:
        names += [each for each in map(canonicalize_name, packages[name]["depends"]) if each not in names]
    download(folder, *(f"{name}=={packages[name]['version']}" for name in names))
    markupsafe = build_wheel(MARKUPSAFE.name, MARKUPSAFE.version, {name: runtime / name for name in MARKUPSAFE.files})
    (folder / markupsafe.filename).write_bytes(markupsafe.content)

    wheels = {canonicalize_name(wheel.name.split("-")[0]): wheel for wheel in folder.glob("*.whl")}
    lock["packages"] = {
        name: packages[name] | {"file_name": wheel.name, "sha256": hashlib.sha256(wheel.read_bytes()).hexdigest()}
        for name, wheel in wheels.items()
    }
    (folder / "pyodide-lock.json").write_text(json.dumps(lock))


def write_jupyterlite(folder):
    """JupyterLite's console, in `folder`/lite, on the Pyodide in `folder`/pyodide."""
    project = folder / "project"
    download(project / "pypi", "comm==0.2.3")  # Its kernel needs this one package more.
    kernel = {"pyodideUrl": "/pyodide/pyodide.mjs", "disablePyPIFallback": True}
    settings = {"litePluginSettings": {"@jupyterlite/pyodide-kernel-extension:kernel": kernel}}
    (project / "jupyter-lite.json").write_text(json.dumps({"jupyter-config-data": settings}))
    options = ["--apps=repl", "--no-sourcemaps", f"--output-dir={folder / 'lite'}"]
    subprocess.run([sys.executable, "-m", "jupyterlite_core", "build", *options], cwd=project, check=True)


def write_index(folder, runtime):
    for pin in (NUMPY, JINJA):
        ((wheel, sha256),) = pin.files.items()
        (folder / pin.name).mkdir(parents=True)
        shutil.copy(runtime / wheel, folder / pin.name)
        link = f'<a href="/simple/{pin.name}/{wheel}#sha256={sha256}">{wheel}</a>'
        (folder / pin.name / "index.html").write_text(link)


@pytest.fixture(scope="module")
def notebook(browser, tmp_path_factory):
    folder, runtime = tmp_path_factory.mktemp("notebook"), fetch_runtime()
    write_distribution(folder / "pyodide", ensure_runtime())
    write_index(folder / "simple", runtime)
    (folder / "worker.js").write_text(WORKER)
    (folder / "index.html").write_text('<script>worker = new Worker("worker.js", { type: "module" })</script>')
    stand_in = altered("llama", folder / SMOLLM)
    with (
        static_host(folder) as url,
        serving("--model", stand_in, "--quant", "f16", "--allow-origin", url) as ours,
        browser.new_context() as context,
    ):
        # Nothing leaves this machine: a test that needs the CDN mocks it.
        context.route(
            lambda address: not address.startswith(("http://127.0.0.1:", "blob:")), lambda route: route.abort()
        )
        requests = []
        context.on("request", lambda request: requests.append(request.url))
        page = context.new_page()
        page.goto(url)

        def run(code):
            return page.evaluate(RUN, code)

        example = manual_example("import micropip", "notebooks.md").replace("https://example.org/site/", ours)
        setup = f"import micropip\nmicropip.set_index_urls({url + 'simple'!r})\n{example}"
        said = run(setup + "'installed'")
        assert said == "installed", said
        yield SimpleNamespace(
            run=run,
            run_on_main_thread=lambda code: page.evaluate(RUN_HERE, setup + code),
            setup=setup,
            folder=folder,
            url=url,
            context=context,
            requests=requests,
            ours=ours,
            pack=ours + PACK,
        )


def test_micropip_resolves_the_wheel_to_numpy_and_jinja_alone(notebook):
    assert notebook.run("' '.join(sorted(micropip.list()))") == "jinja2 markupsafe micropip numpy pyweb"


@pytest.fixture(scope="module")
def native():
    return result_of("run", *MODEL, "--device", "cpu", "--temperature", "0", "--max-tokens", "8", "Hello")


@pytest.mark.parametrize("run", ["run", "run_on_main_thread"])
def test_a_pack_on_another_origin_answers_as_it_does_natively(notebook, native, run):
    ids = getattr(notebook, run)("""
async with model:  # the example's
    reply = await model.generate("Hello", temperature=0, max_tokens=8)
str(reply.token_ids)""")
    assert ids == str(native["token_ids"]) != "[]", ids
    asked_of_us = {url.removeprefix(notebook.ours) for url in notebook.requests if url.startswith(notebook.ours)}
    others = {path for path in asked_of_us if not path.startswith(PACK)}
    assert others == {own_wheel().filename, f"packs/tokenizers-{TOKENIZERS.version}.js"}
    assert FROM_THE_CDN not in notebook.requests


def test_the_tokenizers_script_runs_only_with_its_hash_and_the_cdn_is_the_second_place(notebook):
    def answer_with(body):
        return lambda route: route.fulfill(body=body, headers={"Access-Control-Allow-Origin": "*"})

    on_site = f"{notebook.ours}packs/tokenizers-{TOKENIZERS.version}.js"
    with urlopen(on_site) as response:
        genuine = response.read()
    altered = genuine + b"\nglobalThis.altered = true;"
    load = f"""
from pyweb.host.browser import tokenizer
tokenizer._checked_library.clear()
async with await pyweb.load({notebook.pack!r}) as model:
    text = model.tokenizer.decode(model.tokenizer.encode("Hello"), skip_special_tokens=True)
text"""
    notebook.context.route(on_site, answer_with(altered))
    notebook.context.route(FROM_THE_CDN, answer_with(altered))
    error = notebook.run(load).strip().splitlines()[-1]
    assert error.startswith("pyweb.errors.LoadError")
    assert all(f"{url}: its bytes do not match" in error for url in (on_site, FROM_THE_CDN)), error

    notebook.context.route(FROM_THE_CDN, answer_with(genuine))
    assert notebook.run(load) == "Hello"
    assert notebook.run("import js; hasattr(js, 'altered')") is False
    notebook.context.unroute(on_site)


def test_a_checkpoint_on_the_hub_is_converted_and_stored_with_no_site_of_ours(notebook):
    with Hub().running() as hub:
        hub.publish("acme/llama", TINY / "llama")
        found = notebook.run(f"""
import os
from pyweb import host, loader
os.environ["HF_ENDPOINT"] = {hub.url!r}
pack = await loader.open_pack("acme/llama")
await loader.open_tokenizer(pack)
names = {{piece.name async for piece in pack.on(await host.open_device("gpu")).slices()}}
str((names == set(pack.tensors), type(pack).__name__, type(await loader.open_pack("acme/llama")).__name__))""")
    assert found == "(True, 'ConvertingPack', 'Pack')"


def test_jupyterlite_shows_the_bars_and_the_answer(notebook, native):
    write_jupyterlite(notebook.folder)
    ask = 'reply = await model.generate("Hello", temperature=0, max_tokens=8)\nprint(reply.token_ids)\nmodel, reply'
    page = notebook.context.new_page()
    page.goto(f"{notebook.url}lite/repl/index.html?" + urlencode({"kernel": "python", "code": notebook.setup + ask}))
    outcome = page.locator(".jp-OutputArea-executeResult, [data-mime-type$='stderr']:has-text('Traceback')")
    expect(outcome).to_be_visible(timeout=PATIENCE_MS)

    expect(outcome).to_contain_text(re.compile(r"<Model '.*': llama, .* parameters, f16, context 8,192, on gpu"))
    assert f"<Reply text={native['text']!r}, finish_reason='length'" in outcome.text_content()
    expect(page.locator(".jp-OutputArea").first).to_contain_text(str(native["token_ids"]))
    bar = page.get_by_role("progressbar", name="Loading")
    expect(bar).to_be_visible()
    assert bar.evaluate("bar => bar.value === bar.max && bar.max > 100_000")
    page.close()
