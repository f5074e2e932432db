"""The service worker, on a made-up site whose every file says which version it is."""

import pytest
from starlette.responses import HTMLResponse, RedirectResponse, Response

from pyweb.server.chromium import hosted
from tests.browser.delivery.host import Host

KEEP = """async () => {
  const storage = await import(new URL("storage.js", location).href);
  const warnings = [];
  storage.onWarning((text) => warnings.push(text));
  return [await storage.workOffline(), ...warnings];
}"""
VERSIONS = """async () => [
  document.title,
  (await import(new URL("late.js", location).href)).default,
  await new Promise((resolve) => (new Worker("worker.js", { type: "module" }).onmessage = ({ data }) => resolve(data))),
]"""


def keep(page, url):
    page.goto(url)
    assert page.evaluate(KEEP) == [True]


def version(page, url=None):
    """The site version that the page runs. Fails if its files come from different versions."""
    if url:
        page.goto(url)
    (only,) = set(page.evaluate(VERSIONS))
    return only


def test_sites_that_share_an_origin_each_open_with_the_server_gone(page):
    host = Host()
    host.add_site("", "outer")
    host.add_site("a b/", "inner")
    host.files["moved/index.html"] = host.files["index.html"]
    with hosted(host.app) as url:
        host.faults["index.html"] = [None, RedirectResponse("/moved/")]
        page.goto(url + "?first")
        assert page.evaluate(KEEP) == [True]
        assert host.asked("moved/index.html"), "some hosts redirect index.html"
        keep(page, url + "a%20b/")
    assert version(page, url + "?temperature=0") == "outer"
    assert version(page, url + "a%20b/index.html") == "inner"
    assert page.evaluate(KEEP) == [True]


def test_a_new_deployment_shows_at_once_and_an_open_page_keeps_its_own(page, host):
    keep(page, host.url)
    page.reload()
    host.add_site(version="two")
    host.requests.clear()
    assert version(page.context.new_page(), host.url) == "two"
    assert version(page) == "one"
    assert host.asked("storage.js") == [], "what did not change is not fetched"


def test_a_page_that_opens_while_an_older_version_is_first_being_stored_keeps_its_own(page, host):
    slow = {"data.safetensors": b""}
    host.add_site(more=slow)
    host.holding = True
    page.goto(host.url)
    page.evaluate(f"() => {{ window.keeping = ({KEEP})() }}")
    while not (host.asked("late.js") and host.asked("worker.js") and host.asked()):
        page.wait_for_timeout(10)
    host.add_site(version="two", more=slow)
    newer = page.context.new_page()
    newer.context.new_cdp_session(newer).send("Network.clearBrowserCache")
    newer.goto(host.url)
    host.holding = False
    assert page.evaluate("keeping") == [True]
    assert version(newer) == "two"


def test_a_deployment_that_is_half_done_is_not_used(page, host):
    keep(page, host.url)
    old = host.files["late.js"]
    host.add_site(version="two")
    new, host.files["late.js"] = host.files["late.js"], old
    assert version(page, host.url) == "one"
    kept, warning = page.evaluate(KEEP)
    assert not kept and f"{host.url}late.js is not the file" in warning

    host.files["late.js"] = new
    assert version(page, host.url) == "two"


def test_a_sites_many_files_are_fetched_a_few_at_a_time(page, host):
    host.add_site(more={f"data/{index}.safetensors": b"" for index in range(40)})
    host.holding = True
    asked = []
    page.context.on("request", lambda request: request.url.endswith(".safetensors") and asked.append(request))
    page.goto(host.url)
    page.evaluate(f"() => {{ window.keeping = ({KEEP})() }}")
    while not asked:
        page.wait_for_timeout(10)
    page.wait_for_timeout(300)
    under_way, host.holding = len(asked), False
    assert under_way <= 16 and page.evaluate("keeping") == [True]


def test_old_versions_are_deleted(page, host):
    keep(page, host.url)
    for name in ("two", "three"):
        host.add_site(version=name)
        assert page.evaluate(KEEP) == [True]
    stored = "caches.keys().then(([name]) => caches.open(name)).then((cache) => cache.keys())"
    assert page.evaluate(f"{stored}.then((keys) => keys.filter(({{ url }}) => url.includes('late.js')).length)") == 1


def test_a_failing_server_is_bridged_but_another_site_at_the_address_takes_over(page, host):
    keep(page, host.url)
    host.files = {"index.html": b"<title>somebody else's</title>"}
    host.faults["site.json"] = [Response(status_code=502)]
    assert version(page, host.url) == "one"

    page.reload()
    assert page.title() == "somebody else's"
    assert page.evaluate("caches.keys()") == []
    assert page.evaluate("navigator.serviceWorker.getRegistrations()") == []


@pytest.mark.parametrize(
    "refusal",
    [
        Response(status_code=401),
        Response(status_code=403),
        HTMLResponse("<title>Accept the terms of this network</title>"),
        RedirectResponse("/login"),  # which is a 404
    ],
)
def test_a_refusal_or_a_login_page_leaves_the_stored_site(page, host, refusal):
    keep(page, host.url)
    host.files, host.faults["site.json"] = {}, [refusal] * 2
    assert version(page, host.url) == "one"
    kept, warning = page.evaluate(KEEP)
    assert not kept and "This is the stored version" in warning and "site.json" in warning


def test_a_folder_with_an_index_opens_offline(page):
    host = Host()
    host.add_site("site/", more={"my help/index.html": b"<!doctype html><title>Help</title>"})
    with hosted(host.app) as url:
        keep(page, url + "site/")
    page.context.new_cdp_session(page).send("Network.clearBrowserCache")
    for link in ("my%20help/", "my%20help"):
        page.goto(f"{url}site/{link}?topic=1")
        assert (page.title(), page.url) == ("Help", f"{url}site/my%20help/?topic=1")


def test_a_host_that_rewrites_files_gets_a_warning_and_a_page_that_works_online(page, host):
    host.files["index.html"] += b"<!-- an advertisement -->"
    page.goto(host.url)
    kept, warning = page.evaluate(KEEP)
    assert not kept and "will not work offline" in warning and "index.html" in warning
    assert version(page, host.url) == "one"


def test_without_the_service_worker_old_scripts_in_the_http_cache_are_replaced(page, host):
    assert version(page, host.url) == "one"
    host.add_site(version="two")
    page.goto(host.url + "?again")
    assert page.evaluate(VERSIONS) == ["two", "one", "one"], "the host's max-age makes a mix"
    with page.expect_navigation():
        page.evaluate("() => { import('./python.js').then(({ readSite }) => readSite()) }")
    assert version(page) == "two"
    assert page.evaluate("import('./python.js').then(({ readSite }) => readSite())")["files"]
