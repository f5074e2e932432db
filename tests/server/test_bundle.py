"""What a site takes of a developer's own files, and what it refuses. None of it needs a browser."""

import asyncio
import hashlib
import io
import json
import os
import zipfile

import httpx
import pytest

import pyweb
from pyweb.cli.site_options import build_site
from pyweb.host import open_folder
from pyweb.host.resources import STATIC
from pyweb.server import bundle as includes
from pyweb.server.bundle import read_application
from pyweb.server.chromium import hosted
from pyweb.server.export import RECORD, write_site
from pyweb.server.http import create_app
from pyweb.server.runtime import fetch_runtime
from pyweb.server.site import site_files
from pyweb.weights.pack import Pack
from tests.browser.static_host import static_host
from tests.server.support import contents, wheel, write
from tests.support import ROOT, altered

SCRIPT = "import pyweb\n@pyweb.expose\ndef hello(): ...\n"


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path, {"app.py": SCRIPT})
    return tmp_path


@pytest.mark.posix
def test_an_include_publishes_nothing_hidden_linked_from_outside_or_exported(project, caplog):
    private = [".env", ".git/config", "deep/.key", "__pycache__/a.pyc", "venv/pyvenv.cfg", f"old/{RECORD}"]
    write(project / "data", dict.fromkeys(private, "private") | {"a.txt": "a", "deep/b.txt": "b"})
    write(project, {"outside/secret": "private", "index.html": "<p>"})
    links = {"file": "../outside/secret", "folder": "../outside", "env": ".env", "deep/up": "..", "broken": "none"}
    for name, target in (links | {"loop": "loop", "same.txt": "a.txt"}).items():
        (project / "data" / name).symlink_to(target)
    os.mkfifo(project / "data" / "pipe")

    site = build_site(None, script=project / "app.py", page=project / "index.html", includes=[project / "data"])
    files = site_files(site, fetch_runtime())
    public = {"data/a.txt", "data/deep/b.txt", "data/same.txt"}
    assert {name for name in files if name.startswith("data/")} == public
    assert set(zipfile.ZipFile(io.BytesIO(files["app/script.zip"])).namelist()) == {"app.py", *public}
    assert "folder: it is a link out of the folder" in caplog.text
    assert json.loads(files["site.json"])["packs"] == []


def test_a_site_names_no_folder_of_this_machine(project):
    model = altered("llama", project / "tuned", _name_or_path=str(project / "base"))
    write(project, {"data/a.txt": "a"})
    packages = [wheel(project, "extra-1")]
    site = build_site([str(model)], script=project / "app.py", includes=[project / "data"], packages=packages)
    write_site(site_files(site, fetch_runtime()), project / "site")

    written = contents(project / "site")
    for name in ["app/script.zip", f"pyweb-{pyweb.__version__}-py3-none-any.whl"]:
        archive = zipfile.ZipFile(io.BytesIO(written[name]))
        written |= {member: archive.read(member) for member in archive.namelist()}
    folders = [str(project), str(ROOT), os.environ["PYWEB_CACHE"]]
    assert [name for name, data in written.items() if any(folder.encode() in data for folder in folders)] == []
    assert [name for name in written if "/." in f"/{name}"] == []

    pack = asyncio.run(Pack.open(open_folder(str(project / "site/packs/tuned"))))
    assert pack.config | {"_name_or_path": str(project / "base")} == json.loads(
        (model / "config.json").read_text("utf-8")
    )
    assert pack.manifest.files["config.json"].sha256 == hashlib.sha256(written["packs/tuned/config.json"]).hexdigest()


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (SCRIPT + "def broken(:", r"app.py, line 4: SyntaxError"),
        (SCRIPT + "return", "line 4: SyntaxError: 'return' outside"),
        ("import pyweb\n# @pyweb.expose\ndef hello(): ...", "exposes no function"),
        ("from pyweb import expose", "exposes no function"),
        ("", "exposes no function"),
        ("import pyweb, other\nchat = other.chat\n@chat\n@other.chat\ndef a(): pyweb.x.chat()", "exposes no function"),
        ("import pyweb as p\n@p.chat\ndef a(): ...\np.chat(a)", "line 4: line 2 has @pyweb.chat already"),
        (SCRIPT + "import pandas.io", "line 4: the browser has no module pandas; .* --package"),
        (SCRIPT + "from pyweb import sync", "pyweb.sync does not run in a browser"),
        (SCRIPT + "from . import other", "relative import"),
        pytest.param(SCRIPT + "1+" * 100_000 + "1", "nested too deeply", id="a long sum"),
        (SCRIPT.encode("utf-16"), "save it as UTF-8"),
        ((SCRIPT + "'é'").encode("cp1252"), "save it as UTF-8"),
    ],
)
def test_a_scripts_mistake_is_named_before_the_model_is_looked_for(project, source, message):
    write(project, {"app.py": source})
    with pytest.raises(pyweb.BadArgument, match=message):
        build_site(["./missing"], script=project / "app.py")


@pytest.mark.parametrize(
    "source",
    [
        SCRIPT.replace("\n", "\r\n").encode("utf-8-sig"),
        f"# coding: latin-1\n{SCRIPT}'é'".encode("latin-1"),
        b"from pyweb import expose as offer\n@offer\ndef hello(): ...\nif __name__ == '__main__':\n  import torch",
    ],
)
def test_what_python_would_run_is_shipped_unchanged(project, source):
    write(project, {"app.py": source})
    archive = read_application(project / "app.py", None, [], []).archive()
    assert zipfile.ZipFile(io.BytesIO(archive)).read("app.py") == source


def test_options_that_would_do_nothing_or_break_the_site_are_refused(project):
    write(project, {"index.html": "<p>", "packs/a.txt": "", "python.js": ""})
    script, page = project / "app.py", project / "index.html"
    for options, message in [
        ({"page": page}, "--page belongs to a script"),
        ({"script": project / "caf\udce9.py"}, "rename the file"),
        ({"script": script, "context": 100}, "pass context= to pyweb.load"),
        ({"script": script, "kv_cache": "q8"}, "--kv-cache is for the chat; in a script, pass kv_cache="),
        ({"script": script, "attention": "dash"}, "pass attention= to pyweb.load"),
        ({"script": script, "includes": [project / "none"]}, "no folder or file"),
        ({"script": script, "page": page, "includes": [project / "packs"]}, "packs/a.txt, which the site needs"),
        ({"script": script, "page": page, "includes": [project / "python.js"]}, "python.js, which the site needs"),
    ]:
        with pytest.raises(pyweb.BadArgument, match=message):
            site_files(build_site(None, **options), fetch_runtime())


def test_a_page_may_have_any_name_that_the_first_release_left_free(project):
    released = {"amounts", "download", "gpu", "pack-files", "packs", "python", "service-worker", "storage"}
    released |= {"tokenizer", "warnings", "icon", "index"}
    newer = [path.name for path in STATIC.glob("*.*") if path.stem not in released and not path.match("pyweb*")]
    write(project, dict.fromkeys([*newer, "page.html"], "<p>mine"))
    includes = [project / name for name in newer]
    site = build_site(None, script=project / "app.py", page=project / "page.html", includes=includes)
    files = site_files(site, fetch_runtime())
    assert {files[name] for name in newer} == {b"<p>mine"}


def test_a_missing_model_or_file_gets_a_notice(project, capsys, caplog):
    page = '<script src="pyweb.js"></script><img src="a%20b.png?1"><link rel="stylesheet" href="look.css">'
    write(project, {"app.py": SCRIPT + "NAME = 'some/model'\nawait pyweb.load(NAME)", "p.html": page, "a b.png": ""})
    build_site(None, script=project / "app.py", page=project / "p.html", includes=[project / "a b.png"])
    assert "add --model some/model" in capsys.readouterr().err
    assert caplog.messages == ["p.html loads look.css, which is not on the site; add it with --include."]


@pytest.mark.parametrize(
    ("imports", "prefix"),
    [("import pyweb", "pyweb."), ("from pyweb import chat, shared", ""), ("import pyweb as p", "p.")],
)
def test_a_chat_function_gets_the_chat_page_unless_there_is_another(project, capsys, imports, prefix):
    source = f"{imports}\n@{prefix}chat\nasync def respond(messages): await {prefix}shared('some/model')"
    write(project, {"app.py": source, "p.html": "<p>"})
    files = site_files(build_site(None, script=project / "app.py"), fetch_runtime())
    assert "add --model some/model" in capsys.readouterr().err
    assert files["index.html"] == ROOT / "static/index.html"
    assert {"chat/main.js", "style.css", "app/worker.js", "pyweb.js"} <= files.keys()
    assert json.loads(files["site.json"])["application"]["chat"]
    files = site_files(build_site(None, script=project / "app.py", page=project / "p.html"), fetch_runtime())
    assert (files["index.html"], "chat/main.js" in files) == (b"<p>", False)


def test_the_script_and_the_page_each_find_includes_where_they_do_on_the_disk(project):
    write(project, {"web/index.html": "<p>", "web/style.css": "mine", "web/img/a.png": ""})
    write(project, {"web/markdown.js": "mine", "web/app/views.js": "mine", "web/DOM.js": "mine"})
    site = build_site(None, script=project / "app.py", page=project / "web/index.html", includes=[project / "web"])
    files = site_files(site, fetch_runtime())
    assert (files["index.html"], files["style.css"], files["img/a.png"]) == (b"<p>", b"mine", b"")
    assert files["markdown.js"] == files["app/views.js"] == files["DOM.js"] == b"mine"
    assert "web/img/a.png" in zipfile.ZipFile(io.BytesIO(files["app/script.zip"])).namelist()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_a_page_is_the_same_however_it_was_saved_and_an_include_is_never_changed(project, encoding):
    saved = "<![ if old ]>\r\n<p>Café 🌍".encode(encoding)
    write(project, {"mes pages/é.html": saved, "mes pages/données.txt": saved})
    site = build_site(
        None, script=project / "app.py", page=project / "mes pages/é.html", includes=[project / "mes pages"]
    )
    files = site_files(site, fetch_runtime())
    assert files["index.html"] == "<![ if old ]>\n<p>Café 🌍".encode("utf-8-sig")
    assert (
        files["données.txt"]
        == zipfile.ZipFile(io.BytesIO(files["app/script.zip"])).read("mes pages/données.txt")
        == saved
    )


def test_too_much_to_include_is_refused_before_any_is_read(project, monkeypatch):
    monkeypatch.setattr(includes, "MAX_FILES", 3)
    write(project, dict.fromkeys(["a/1", "a/2", "b/1", "c/1"], ""))
    assert len(includes.find_files([project / "a", project / "b", project / "a"])) == 2
    with pytest.raises(pyweb.BadArgument, match="c brings the included files to over 3 files"):
        includes.find_files([project / name for name in "abc"])
    os.truncate(project / "a/1", includes.MAX_BYTES + 1)
    with pytest.raises(pyweb.BadArgument, match="over 1 GiB"):
        build_site(None, script=project / "app.py", includes=[project / "a"])


@pytest.mark.posix
def test_a_folders_address_is_answered_as_by_a_static_host(project):
    pages = {"page.html": "<p>", "help/index.html": "<p>Help", "help/é: ?/index.html": "<p>More", "img/a.png": ""}
    write(project, {f"web/{name}": text for name, text in pages.items()})
    site = build_site(None, script=project / "app.py", page=project / "web/page.html", includes=[project / "web"])
    write_site(site_files(site, fetch_runtime()), project / "site")
    more = "help/%C3%A9%3A%20%3F"
    with hosted(create_app(site, fetch_runtime())) as served, static_host(project / "site") as exported:
        for path in "", "help/", "help", "help?a=%20&b", more, f"{more}/":
            ours, theirs = (httpx.get(url + path, follow_redirects=True, trust_env=False) for url in (served, exported))
            assert (ours.status_code, ours.text, ours.url.raw_path) == (200, theirs.text, theirs.url.raw_path)
        for path in "img/", "img", "help/index.html/", "/help":
            assert httpx.get(served + path, trust_env=False).status_code == 404
