"""Downloading and keeping packs: the JavaScript alone, in Chromium."""

import json

import pytest
from playwright.sync_api import Error
from starlette.responses import HTMLResponse, Response

from pyweb.server.chromium import hosted
from pyweb.weights.manifest import VERSION
from pyweb.weights.parsing import MAX_BYTES
from tests.browser.delivery.host import SHARD_BYTES, Host, sha256

PACK = "packs/model/"
# `read` asks for a pack's files as Python does, and gives the hash of each by name.
HELPERS = """async () => {
  const { readFile } = await import(new URL("packs.js", location).href);
  window.storage = await import(new URL("storage.js", location).href);
  window.warnings = [];
  storage.onWarning((text) => warnings.push(text));
  window.read = async (pack, count) => {
    const { files } = JSON.parse(new TextDecoder().decode(await readFile(pack, "manifest.json")));
    const found = {};
    for (const [name, { sha256 }] of Object.entries(files).slice(0, count)) {
      const digest = await crypto.subtle.digest("SHA-256", await readFile(pack, name, sha256));
      found[pack + name] = Array.from(new Uint8Array(digest), (byte) => byte.toString(16).padStart(2, "0")).join("");
    }
    return found;
  };
}"""
FLIP_A_STORED_BYTE = """async (ending) => {
  const cache = await caches.open((await caches.keys())[0]);
  const key = (await cache.keys()).find(({ url }) => url.endsWith(ending));
  const stored = await cache.match(key);
  const bytes = new Uint8Array(await stored.arrayBuffer());
  bytes[1234] ^= 1;
  await cache.put(key, new Response(bytes, { headers: stored.headers }));
}"""


def visit(page, url):
    page.goto(url)
    page.evaluate(HELPERS)


def read_whole(page, host):
    found = page.evaluate("(pack) => read(pack)", PACK)
    assert len(found) > 1 and found == {path: sha256(host.files[path]) for path in found}


def wait_for_shard_requests(page, host, count):
    for _ in range(3000):
        if len(host.asked()) >= count:
            break
        page.wait_for_timeout(10)
    page.wait_for_timeout(200)  # Gives an unwanted request time to arrive.
    assert len(host.asked()) == count


def test_shards_come_in_parallel_once_and_a_second_visit_fetches_none(page, host):
    shards = host.add_pack()
    size = len(shards) * SHARD_BYTES + len(host.files[PACK + "config.json"])
    visit(page, host.url)
    assert page.evaluate("(pack) => storage.packStatus(pack)", PACK) == {"size": size, "cached": 0}
    assert host.asked() == []

    host.holding = True
    page.evaluate("(pack) => { window.done = []; storage.prefetchPack(pack, (...report) => done.push(report)) }", PACK)
    wait_for_shard_requests(page, host, 4)
    page.evaluate("(pack) => { window.reading = read(pack) }", PACK)
    host.holding = False
    assert len(page.evaluate("reading")) == len(shards) + 1
    reports = page.evaluate("done")
    assert reports == sorted(reports) and (reports[0], reports[-1]) == ([0, size], [size, size])

    visit(page, host.url)
    read_whole(page, host)
    assert sorted(host.asked()) == [(shard, None) for shard in sorted(shards)]
    assert page.evaluate("(pack) => storage.packStatus(pack)", PACK) == {"size": size, "cached": size}
    assert page.evaluate("storage.listStored()") == [{"name": "model 0", "url": host.url + PACK, "bytes": size}]
    assert page.evaluate("warnings") == []


@pytest.mark.parametrize("knows_ranges", [True, False])
def test_a_cut_download_resumes(page, host, knows_ranges):
    shard = host.add_pack()[1]
    host.faults[shard], host.knows_ranges = ["cut", Response(status_code=503)], knows_ranges
    visit(page, host.url)
    read_whole(page, host)
    rest = f"bytes={SHARD_BYTES // 2}-"
    assert host.asked(shard) == [(shard, None), (shard, rest), (shard, rest)]


def test_a_flipped_byte_on_the_way_or_in_the_cache_fetches_only_that_shard_again(page, host):
    shards = host.add_pack()
    host.faults[shards[0]] = [Response(bytes(SHARD_BYTES))]
    visit(page, host.url)
    read_whole(page, host)
    page.evaluate(FLIP_A_STORED_BYTE, shards[2].removeprefix(PACK))
    for _ in range(2):
        visit(page, host.url)
        read_whole(page, host)
    assert [len(host.asked(shard)) for shard in shards] == [2, 1, 2, 1, 1, 1]


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (HTMLResponse("<!doctype html><title>Sign in</title>"), "a web page"),
        (Response(bytes(SHARD_BYTES)), "SHA-256"),
        (Response(bytes(SHARD_BYTES + 1)), "more than"),
        (Response(status_code=404), "404"),
    ],
)
def test_a_wrong_file_is_an_error_that_names_it_and_is_not_kept(page, host, fault, cause):
    (shard,) = host.add_pack(shards=1)
    host.faults[shard] = [fault] * 9
    visit(page, host.url)
    with pytest.raises(Error, match=f"cannot load {host.url}{shard}: .*{cause}"):
        read_whole(page, host)
    assert page.evaluate("(pack) => storage.packStatus(pack)", PACK)["cached"] < SHARD_BYTES
    assert page.evaluate("warnings") == []

    host.faults.clear()
    read_whole(page, host)


def test_a_web_page_in_place_of_the_manifest_stores_nothing(page, host):
    host.files[PACK + "manifest.json"] = b"<html>"
    visit(page, host.url)
    with pytest.raises(Error, match=f"{host.url}{PACK}manifest.json: the server sent a web page"):
        page.evaluate("(pack) => storage.prefetchPack(pack)", PACK)
    assert page.evaluate("caches.keys()") == []


@pytest.mark.parametrize("told", [True, False], ids=["told beforehand", "found out by writing"])
def test_a_quota_smaller_than_the_model_is_one_warning_and_it_loads(page, host, told):
    host.add_pack()
    quota = 3 * SHARD_BYTES
    visit(page, host.url)
    limit = {"origin": host.url.rstrip("/"), "quotaSize": quota}
    page.context.new_cdp_session(page).send("Storage.overrideQuotaForOrigin", limit)
    page.evaluate(
        "(quota) => { navigator.storage.estimate = async () => ({ quota, usage: 0 }) }", quota if told else 1e12
    )
    page.evaluate("(pack) => storage.prefetchPack(pack)", PACK)
    read_whole(page, host)
    (warning,) = page.evaluate("warnings")
    assert "cannot keep model 0 (2 MB): it has no room" in warning


def test_without_a_cache_only_two_shards_wait_in_memory(page, host):
    shards = host.add_pack()
    page.add_init_script("Object.defineProperty(window, 'caches', { value: undefined })")
    visit(page, host.url)
    page.evaluate("(pack) => storage.prefetchPack(pack)", PACK)
    assert host.asked() == []
    page.evaluate("(pack) => read(pack, 3)", PACK)  # the config and two shards
    wait_for_shard_requests(page, host, 4)
    assert sorted(path for path, _ in host.asked()) == sorted(shards[:4])
    assert "no cache" in page.evaluate("warnings")[0]
    assert page.evaluate("storage.listStored()") == []


def test_a_stored_pack_is_read_with_the_server_gone(page):
    host = Host()
    host.add_site()
    host.add_pack()
    with hosted(host.app) as url:
        visit(page, url)
        page.evaluate("(pack) => storage.prefetchPack(pack)", PACK)
        visit(page, url)
    read_whole(page, host)


def test_a_new_version_takes_the_old_one_s_place_and_keeps_what_they_share(page, host):
    host.add_pack(shards=2)
    visit(page, host.url)
    read_whole(page, host)
    host.add_pack(shards=3)
    read_whole(page, host)
    assert len(host.asked()) == 3

    host.add_pack(shards=1, seed=1)
    assert page.evaluate("(pack) => storage.packStatus(pack)", PACK)["cached"] == 0
    assert page.evaluate("storage.listStored()")[0]["name"] == "model 0", "asking alone deletes nothing"
    read_whole(page, host)
    size = SHARD_BYTES + len(host.files[PACK + "config.json"])
    assert page.evaluate("storage.listStored()") == [{"name": "model 1", "url": host.url + PACK, "bytes": size}]


def test_a_newer_format_or_a_vast_manifest_is_refused_and_the_stored_pack_stays(page, host):
    host.add_pack(shards=1)
    visit(page, host.url)
    read_whole(page, host)
    before = page.evaluate("storage.listStored()")
    host.add_pack(shards=1, seed=1)
    newer = json.dumps(json.loads(host.files[PACK + "manifest.json"]) | {"version": VERSION + 1}).encode()
    for manifest, cause in [(newer, "upgrade"), (newer.ljust(MAX_BYTES + 1), f"over {MAX_BYTES >> 20} MiB")]:
        host.files[PACK + "manifest.json"] = manifest
        with pytest.raises(Error, match=cause):
            page.evaluate("(pack) => storage.prefetchPack(pack)", PACK)
    assert page.evaluate("storage.listStored()") == before and len(host.asked()) == 1


def test_deleting_touches_one_pack_or_one_site(page, host):
    host.add_site("other/")
    for seed, folder in enumerate([PACK, "packs/second/", "other/" + PACK]):
        host.add_pack(folder, shards=1, seed=seed)
    names = "storage.listStored().then((packs) => packs.map(({ name }) => name))"
    visit(page, host.url + "other/")
    page.evaluate("(pack) => read(pack)", PACK)
    visit(page, host.url)
    page.evaluate("Promise.all([read('packs/model/'), read('packs/second/')])")

    page.evaluate("storage.deleteStored('packs/model')")
    assert page.evaluate(names) == ["model 1"]
    page.evaluate("storage.deleteStored()")
    assert page.evaluate(names) == []
    read_whole(page, host)
    assert page.evaluate(names) == ["model 0"]
    visit(page, host.url + "other/")
    assert page.evaluate(names) == ["model 2"]


def test_a_stopped_download_starts_no_more_shards_and_resumes_without_the_stored_ones(page, host):
    shards = host.add_pack(shards=8)
    visit(page, host.url)
    host.holding = True
    page.evaluate(
        """(pack) => {
            window.stopping = new AbortController();
            window.ended = storage.prefetchPack(pack, undefined, stopping.signal).catch(({ name }) => name);
        }""",
        PACK,
    )
    wait_for_shard_requests(page, host, 4)
    assert page.evaluate("stopping.abort(), ended") == "AbortError"
    host.holding = False
    wait_for_shard_requests(page, host, 4)
    read_whole(page, host)
    assert len(host.asked()) == 4 + len(shards) and len(host.asked("config.json")) == 1
    assert page.evaluate("warnings") == []


def test_two_tabs_download_each_shard_once(page, host):
    shards = host.add_pack()
    tabs = [page, page.context.new_page()]
    host.holding = True
    for tab in tabs:
        visit(tab, host.url)
        tab.evaluate("(pack) => { window.stored = storage.prefetchPack(pack) }", PACK)
        wait_for_shard_requests(tab, host, 4)
    host.holding = False
    for tab in tabs:
        tab.evaluate("stored")
    assert len(host.asked()) == len(shards)
