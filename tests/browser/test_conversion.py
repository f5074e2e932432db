"""Checkpoints and GGUF files, opened in a real Pyodide from a stand-in Hub, a URL and the disk."""

import base64
import json
import os
import shutil
from itertools import count
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import snapshot_download
from starlette.responses import Response

import pyweb
from pyweb.server.chromium import hosted
from pyweb.server.http import create_app
from tests.browser.harness import finish, in_thread
from tests.browser.static_host import static_host
from tests.support import DATA, SMOLLM, TINY, altered
from tests.vision.support import VISION
from tests.weights.gguf.samples import MIXED, RECORDED
from tests.weights.gguf.writer import from_checkpoint, write_gguf
from tests.weights.support import contents, decoded, load, save
from tools.common.driven_python import Python
from tools.common.hub import TOKEN, Hub

BATCH = 40_000
"""So few bytes make a shard here that a tiny model has several."""
SET_UP = """
import asyncio, base64, js, os, numpy as np, pyweb
from pyweb import host, loader
from pyweb.tab import shards
os.environ["HF_ENDPOINT"] = hub
USUAL_BATCH, shards.BATCH_BYTES = shards.BATCH_BYTES, batch
device = await host.open_device("gpu")

async def weights_of(source, progress=lambda *_: None, quant="auto", revision=None):
    "What `load` would upload, with no kernel of the model's to compile."
    pack = await loader.open_pack(source, quant, revision=revision)
    await loader.open_tokenizer(pack)
    rows = {}
    for part in pack.on(device), pack.on_demand():
        async for piece in part.slices(progress):
            assert pack.tensors[piece.name].on_demand == (part is not pack)
            planes = {name: np.frombuffer(b.read(), "u1").reshape(piece.rows, -1) for name, b in piece.planes.items()}
            rows[piece.name] = rows.get(piece.name, b"") + pack.tensors[piece.name].format.decode(planes).tobytes()
    return {name: base64.b64encode(data).decode() for name, data in rows.items()}

async def error_of(job):
    try:
        await job
    except pyweb.Error as error:
        return f"{type(error).__name__}: {error}"
result = None
"""
_names = (f"acme/model{number}" for number in count())


@pytest.fixture(scope="module")
def running_hub():
    with Hub().running() as hub:
        yield hub


@pytest.fixture
def hub(running_hub):
    running_hub.requests.clear()
    running_hub.fault = lambda asked: None
    return running_hub


@pytest.fixture(scope="module")
def python(browser, running_hub):
    pack = in_thread(lambda: load(TINY / "qwen2", "q8"))
    # The site's policy allows other hosts only over https.
    with hosted(create_app([pack])) as url, browser.new_context(bypass_csp=True) as context:
        python = Python(context.new_page(), url)
        python.run(SET_UP, hub=running_hub.url, batch=BATCH)
        yield python


def published(hub, folder):
    hub.publish(name := next(_names), folder)
    return name


def weights_of(python, source, **options):
    return python.run("result = await weights_of(source, **options)", source=source, options=options)


def error_of(python, source, **options):
    return python.run("result = await error_of(weights_of(source, **options))", source=source, options=options)


def assert_native(found, source, quant="auto"):
    """Each tensor is as near the original as the native converter's. The GPU may round a tie the other way."""
    exact = "auto" if source.is_file() else "f16"

    def tensors(quant):
        return in_thread(lambda: decoded(load(source, quant)))

    native, original = tensors(quant), tensors(exact)
    assert found.keys() == native.keys()
    for name, values in original.items():
        own = np.frombuffer(base64.b64decode(found[name]), np.float32).reshape(values.shape)
        allowed = 1.01 * np.linalg.norm(native[name] - values) + 1e-6 * np.linalg.norm(values)
        assert np.linalg.norm(own - values) <= allowed, name


def weight_requests(hub):
    """Those past a file's header, which is fetched from byte 0."""
    return [asked for asked in hub.requests if asked.url.startswith(hub.cdn) and asked.range and asked.range.start]


def rate_limit(seconds):
    return Response(status_code=429, headers={"RateLimit": f'"resolvers";r=0;t={seconds}'})


def stored_models(python):
    return python.page.evaluate("import('./storage.js').then((storage) => storage.listStored())")


@pytest.mark.parametrize(
    ("family", "quant"),
    [
        ("llama", "q4tp"),
        ("qwen3_moe", "q8"),
        ("granitemoe", "q4tp"),
        ("whisper", "q8"),
        ("qwen3_5", "f16"),
        ("xlm_roberta", "auto"),
    ],
)
def test_a_checkpoint_gives_the_native_weights_and_then_needs_no_network(python, hub, family, quant):
    name = published(hub, TINY / family)
    first = weights_of(python, name, quant=quant)
    assert_native(first, TINY / family, quant)
    assert len(weight_requests(hub)) > 2
    hub.requests.clear()
    assert weights_of(python, name, quant=quant) == first
    assert weights_of(python, f"{hub.url}{name}/tree/{hub.branches[name]}", quant=quant) == first
    assert not hub.requests


@pytest.mark.parametrize("family", ["llama3", "qwen3_5_moe"])
def test_a_gguf_file_in_parts_gives_the_native_weights(python, hub, tmp_path, family):
    write_gguf(tmp_path / "a b.gguf", *from_checkpoint(TINY / family, dtype=np.float16), split_max_tensors=15)
    first = min(tmp_path.iterdir())
    assert_native(weights_of(python, f"{published(hub, tmp_path)}:{first.name}"), first)


def test_a_vision_tower_is_stored_with_the_rest_and_loaded_apart(python, hub):
    found = weights_of(python, published(hub, VISION / "smolvlm"), quant="q4tp")
    assert any("vision" in name for name in found)
    assert_native(found, VISION / "smolvlm", "q4tp")
    assert len(fetched := [asked.range for asked in weight_requests(hub)]) == len(set(fetched))


def test_a_model_that_the_first_release_to_convert_stored_still_opens(python, hub):
    frozen = json.loads((DATA / "converted_v1.json").read_text("utf-8"))
    files = contents(DATA / "pack_v1") | {name: text.encode() for name, text in frozen["files"].items()}
    store = """async ([location, files]) => {
      const cache = await caches.open(`pyweb-pack ${new URL(".", self.location)} ${location}`);
      for (const [name, bytes] of files) {
        const response = new Response(Uint8Array.fromBase64(bytes), { headers: { "Content-Length": 1 } });
        await cache.put(location + name.replace("@", "%40"), response);
      }
      return (await (await import("./storage.js")).listStored()).at(-1).conversion;
    }"""
    listed = python.page.evaluate(
        store, [frozen["location"], [(k, base64.b64encode(v).decode()) for k, v in files.items()]]
    )
    assert listed["isWhole"]
    assert weights_of(python, "acme/frozen") == weights_of(python, **listed["origin"]) != {}
    assert not hub.requests


def test_a_gguf_file_of_llama_cpps_gives_the_native_weights(python, hub):
    """test_gguf.py runs those in a browser, so the kernels for its many types are not compiled again here."""
    url = f"{hub.url}{(name := published(hub, RECORDED))}/resolve/main/mixed.gguf?download=true"
    assert_native(weights_of(python, url), MIXED)
    assert stored_models(python)[-1]["name"] == f"{name}:mixed.gguf"


def test_a_tokenizer_that_its_config_overrules_keeps_its_merges(python, hub, tmp_path):
    folder = altered("llama", tmp_path / "model", "tokenizer_config.json", pad_token="<new>")
    code = "result = (await loader.open_tokenizer(await loader.open_pack(source))).encode(text)"
    native = finish(pyweb.loader.open_tokenizer(in_thread(lambda: load(folder)))).encode(text := "the rain<new>")
    assert python.run(code, source=published(hub, folder), text=text) == native
    assert len(native) < len("the rain") + 2  # Some letters were merged.


def test_a_url_is_converted_again_when_it_changes_and_never_mixes_versions(python, hub, tmp_path):
    folder = shutil.copytree(TINY / "qwen3_moe", tmp_path / "model")
    url = hub.cdn + hub.publish("any/host", folder)
    assert_native(first := weights_of(python, url), folder)
    hub.requests.clear()
    assert weights_of(python, url) == first
    assert not weight_requests(hub)
    hub.fault = lambda asked: Response(status_code=503)
    assert weights_of(python, url) == first

    def change_the_last_file(asked):
        if weight_requests(hub):
            os.utime(max(folder.glob("*.safetensors")), (1, 1))

    os.utime(folder / "config.json", (1, 1))
    hub.fault = change_the_last_file
    assert "00005.safetensors changed during the download; load it again" in error_of(python, url)
    hub.fault = lambda asked: None
    assert weights_of(python, url) == first
    assert [each["name"] for each in stored_models(python)].count(url.rpartition("/")[2]) == 1


def test_a_new_commit_during_the_download_is_not_mixed_in(python, hub, tmp_path):
    name = published(hub, TINY / "llama")
    hub.fault = lambda asked: hub.publish(name, TINY / "llama3") and None
    assert_native(weights_of(python, name), TINY / "llama")


def test_a_cut_and_a_rate_limit_are_ridden_out(python, hub):
    faults = ["cut", rate_limit(seconds=0)]
    hub.fault = lambda asked: faults.pop(0) if faults and asked.range.start else None
    assert_native(weights_of(python, published(hub, TINY / "llama")), TINY / "llama")
    cut, *later = (asked.range for asked in weight_requests(hub))
    assert cut[len(cut) // 2 :] in later


def test_a_cancelled_load_stops_fetching_and_the_next_one_resumes(python, hub):
    name, half = published(hub, TINY / "llama"), (TINY / "llama" / "model.safetensors").stat().st_size // 2
    hub.fault = lambda asked: "hang" if asked.range.start > half else None
    code = """
def progress(stage, done, total):
    if done > half:
        asyncio.get_running_loop().call_later(1, loading.cancel)
loading = asyncio.ensure_future(pyweb.load(source, progress=progress))
await asyncio.wait([loading])
result = loading.cancelled()
"""
    with python.page.expect_event("requestfailed", lambda request: ".safetensors" in request.url):
        assert python.run(code, source=name, half=half)
    hub.requests.clear()
    hub.fault = lambda asked: None
    assert_native(weights_of(python, name), TINY / "llama")
    assert min(asked.range.start for asked in weight_requests(hub)) > half / 2


def test_a_damaged_shard_is_reported_and_then_mended(python, hub):
    first = weights_of(python, name := published(hub, TINY / "llama"))
    python.page.evaluate("""async () => {
      const cache = await caches.open((await caches.keys()).at(-1));
      await cache.put((await cache.keys()).find(({ url }) => url.endsWith(".safetensors")), new Response("bad"));
    }""")
    assert "missing or damaged; load it again" in error_of(python, name)
    hub.requests.clear()
    assert weights_of(python, name) == first
    assert len(weight_requests(hub)) == 1


def test_a_model_that_is_deleted_while_it_converts_is_not_marked_whole(python, hub):
    python.page.evaluate("""async () => {
      const { deleteStored } = await import("./storage.js");
      const { put } = Cache.prototype;
      Cache.prototype.put = async function (url, response) {
        await put.call(this, url, response);
        if (!url.endsWith(".safetensors")) return;
        Cache.prototype.put = put;
        await deleteStored(new URL(".", url).href);
      };
    }""")
    first = weights_of(python, name := published(hub, TINY / "llama"))
    assert [each["conversion"]["isWhole"] for each in stored_models(python) if each["name"] == name] == [False]
    assert weights_of(python, name) == first


def test_a_full_storage_is_a_warning(python, hub):
    code = """
import logging
warnings, handler = [], logging.Handler()
handler.emit = lambda record: warnings.append(record.getMessage())
logging.getLogger("pyweb").addHandler(handler)
result = await weights_of(source), warnings
"""
    python.page.evaluate("""() => {
      self.put = Cache.prototype.put;
      Cache.prototype.put = () => Promise.reject(new QuotaExceededError());
    }""")
    found, warnings = python.run(code, source=(name := published(hub, TINY / "llama")))
    python.page.evaluate("() => { Cache.prototype.put = self.put }")
    assert_native(found, TINY / "llama")
    assert warnings == [
        f"The browser cannot keep {name}: it has no room. It loads anyway, and downloads again next time."
    ]


def test_what_cannot_load_is_refused_before_any_weights_are_fetched(python, hub, tmp_path):
    def refusal(source, **options):
        return error_of(python, source, **options) or "no error"

    assert "Unsupported: the model_type 'gpt9'" in refusal(
        published(hub, altered("llama", tmp_path / "a", model_type="gpt9"))
    )
    assert "its config.json implies" in refusal(published(hub, altered("llama", tmp_path / "b", vocab_size=999)))
    (altered("llama", tmp_path / "c") / "adapter_model.safetensors").touch()
    (tmp_path / "c" / "adapter_config.json").touch()
    assert "has a LoRA adapter" in refusal(published(hub, tmp_path / "c"))
    assert "not a model on the Hub; check the spelling" in (missing := refusal("acme/nothing"))
    assert missing.endswith("one of this site's: qwen2")
    assert "has no such revision" in refusal(name := published(hub, RECORDED), revision="v9")
    assert f"name one, as {name}:FILE: mixed.gguf" in refusal(name)
    assert "has no file other.gguf" in refusal(f"{name}:other.gguf")
    assert "there is no file" in refusal(f"{hub.cdn}{hub.branches[name]}/other.gguf")
    with static_host(TINY) as without_cors:
        assert "does not let other sites read it (CORS)" in refusal(f"{without_cors}llama")
    assert not weight_requests(hub)
    assert "which cannot become q8" in refusal(f"{name}:mixed.gguf", quant="q8")
    hub.requests.clear()
    hub.fault = lambda asked: "whole"
    assert "does not serve ranges" in refusal(name := published(hub, TINY / "llama"))
    hub.fault = lambda asked: rate_limit(seconds=300)
    assert "wait five minutes" in refusal(name)
    assert sum(asked.url.startswith(hub.cdn) for asked in hub.requests) == 2  # Neither was tried again.
    assert not weight_requests(hub)


def test_a_weight_that_is_not_finite_is_refused_by_name(python, hub, tmp_path):
    path = altered("llama", tmp_path / "model") / "model.safetensors"
    data = bytearray(path.read_bytes())
    start = 8 + int.from_bytes(data[:8], "little")
    start += json.loads(data[8:start])[name := "model.layers.1.self_attn.v_proj.weight"]["data_offsets"][0]
    data[start : start + 4] = b"\xff" * 4
    path.write_bytes(data)
    assert f"{name} of acme/" in (error := error_of(python, published(hub, path.parent)))
    assert "not finite" in error


def test_a_gpu_that_converts_wrongly_stores_no_model(python, hub):
    code = """
from dataclasses import replace
from unittest.mock import patch
from pyweb.nn import wgsl
def spoiled(*arguments, render=wgsl.render, **constants):
    shader = render(*arguments, **constants)
    return replace(shader, source=shader.source.replace("round(steps)", "-round(steps)"))
with patch.object(wgsl, "render", spoiled):
    result = await error_of(weights_of(source, quant="q4tp"))
"""
    name = published(hub, TINY / "llama")
    assert "wrongly; update" in python.run(code, source=name)
    assert_native(weights_of(python, name, quant="q4tp"), TINY / "llama", "q4tp")


def test_a_token_opens_a_gated_model_and_goes_only_to_the_hub(python, hub):
    hub.gated.add(name := published(hub, TINY / "llama"))
    assert f"{name} is gated; accept its terms at {hub.url}{name}" in error_of(python, name)
    python.run("os.environ['HF_TOKEN'] = token", token=TOKEN)
    try:
        assert_native(weights_of(python, name), TINY / "llama")
        python.run("result = (await loader.open_pack(source)).name", source=hub.cdn + hub.branches[name])
    finally:
        python.run("del os.environ['HF_TOKEN']")
    assert all(asked.url.startswith(hub.url) for asked in hub.requests if asked.authorization)
    assert not any(TOKEN in asked.url for asked in hub.requests)
    everything = """async () => (await Promise.all((await caches.keys()).map(async (name) => {
      const cache = await caches.open(name);
      const texts = (await cache.matchAll()).map((response) => response.text());
      return [name, (await cache.keys()).map(({ url }) => url), await Promise.all(texts)];
    }))).join()"""
    assert name in (stored := python.page.evaluate(everything))
    assert TOKEN not in stored


def test_the_visitors_files_and_folders(python, hub, tmp_path):
    def pick(paths, code="result = await weights_of(js.picker.files)", folder=False):
        make = """(webkitdirectory) => {
          window.picker = document.createElement("input");
          Object.assign(picker, { type: "file", multiple: true, webkitdirectory });
          document.body.replaceChildren(picker);
        }"""
        python.page.evaluate(make, folder)
        python.page.set_input_files("input[type=file]", paths)
        return python.run(code)

    assert_native(pick(TINY / "xlm_roberta", folder=True), TINY / "xlm_roberta")
    twin = shutil.copytree(TINY / "xlm_roberta", tmp_path / "twin")  # Its files have the same sizes and times.
    assert pick(twin, "result = (await loader.open_pack(js.picker.files)).name", folder=True) == "twin"
    assert_native(pick(list((TINY / "qwen3_moe").iterdir())), TINY / "qwen3_moe")
    assert_native(from_file := pick(MIXED, "result = await weights_of(js.picker.files.item(0))"), MIXED)
    upload = "result = await weights_of(pyweb.File('a.gguf', (await js.picker.files.item(0).arrayBuffer()).to_bytes()))"
    assert python.run(upload) == from_file
    in_thread(lambda: save(MIXED, tmp_path / "pack"))
    assert pick(tmp_path / "pack", folder=True) == from_file
    inspect = """
from pyweb.page.chat import Page
await Page((result := []).append).obey('{"type": "inspect"}', js.picker.files)
"""
    assert "a pack that this page cannot keep" in python.run(inspect)[0]
    handle = """
folder = await (await js.navigator.storage.getDirectory()).getDirectoryHandle("models", create=True)
writer = await (await folder.getFileHandle("a.gguf", create=True)).createWritable()
await writer.write(js.picker.files.item(0))
await writer.close()
result = await weights_of(folder)
"""
    assert pick(MIXED, handle) == from_file
    refused = "result = [await error_of(pyweb.load(each)) for each in (js.picker.files, 5, [], js.document)]"
    alone, *others = pick(TINY / "llama" / "model.safetensors", refused)
    assert "has no config.json" in alone
    assert all(error.startswith("BadArgument") for error in others)
    assert not hub.requests


def test_a_pack_is_still_found_on_the_site_at_a_url_and_on_the_hub(python, hub):
    pack = in_thread(lambda: load(TINY / "qwen2", "q8"))
    name, root = published(hub, Path(pack.folder.location)), python.page.url.removesuffix("site.json")
    code = "result = [(await loader.open_pack(source)).folder.location for source in sources]"
    on_site = ["qwen2", "packs/qwen2", "./packs/qwen2/", "/packs/qwen2", f"{root}packs/qwen2"]
    assert python.run(code, sources=[*on_site, name]) == [f"{root}packs/qwen2/"] * 5 + [
        f"{hub.url}{name}/resolve/main/"
    ]
    assert "pack in q8" in error_of(python, "qwen2", quant="f16")


def test_smollm2_answers_as_in_transformers_with_its_weights_off_the_heap(python, hub):
    expected = json.loads((DATA / "smollm2_135m.json").read_text("utf-8"))[0]
    hub.publish(SMOLLM, Path(snapshot_download(SMOLLM, allow_patterns=["*.json", "model.safetensors"])))
    code = """
shards.BATCH_BYTES = USUAL_BATCH
async with await pyweb.load(source, context=128) as model:
    reply = await model.generate(prompt, temperature=0, max_tokens=3)
result = model.info.quantization, reply.token_ids
"""
    assert python.run(code, source=SMOLLM, prompt=expected["prompt"]) == ["q8", expected["token_ids"][:3]]
    assert python.page.evaluate("pyodide._module.HEAPU8.length") < 128 << 20
    assert len(weight_requests(hub)) < 15
