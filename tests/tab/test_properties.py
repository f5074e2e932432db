"""How a tab reads addresses, the Hub's listings and headers, and how it cuts a model into ranges."""

import asyncio
import importlib
import json
import sys
from contextlib import suppress
from typing import NamedTuple
from unittest.mock import AsyncMock, patch
from urllib.parse import urlsplit

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pyweb.errors import Error
from pyweb.host.protocols import MemoryBlob
from pyweb.tab import shards
from pyweb.tab.address import HUB, HubModel, hub_model, read_listing
from pyweb.tab.planning import checked_conversion, plan_of
from pyweb.weights.formats import Q8
from pyweb.weights.gguf.blocks import BLOCK_TYPES
from pyweb.weights.local import LocalRepository
from pyweb.weights.manifest import ROW_ALIGNMENT, StoredTensor
from pyweb.weights.plan import FileTensor
from tests.damage import spoilt
from tests.server.support import contents, write
from tests.support import DATA, TINY
from tests.text.properties import examples


@pytest.fixture(autouse=True, scope="module")
def usual_hub():
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.delenv("HF_ENDPOINT", raising=False)
        yield


@pytest.mark.parametrize(
    ("source", "model"),
    [
        ("a/b", ("a/b", None, "main")),
        ("a/b:q/c d.gguf", ("a/b", "q/c d.gguf", "main")),
        (f"{HUB}/a/b/", ("a/b", None, "main")),
        (f"{HUB}/a/b/tree/refs%2Fpr%2F1", ("a/b", None, "refs/pr/1")),
        (f"{HUB}/a/b/blob/v1/c%20d.gguf?download=true", ("a/b", "c d.gguf", "v1")),
        (f"{HUB}/a/b/resolve/main/folder", None),
        (f"{HUB}.example.org/a/b", None),
        ("models/c.gguf", None),
        ("./a/b", None),
    ],
)
def test_addresses_as_people_copy_them(source, model):
    assert hub_model(source, None) == (model and HubModel(*model))


@examples(150)
@given(st.lists(st.sampled_from([*"ab/.:?#@[%\\é", "..", "%2F", "%2e", "/resolve/", ".gguf", "a/b"])), st.booleans())
def test_an_address_never_leads_a_token_off_its_repository(parts, is_url):
    if model := hub_model(f"{HUB}/" * is_url + "".join(parts), None):
        url = urlsplit(model.file_url(model.gguf or "config.json"))
        assert (url.netloc, url.query, url.fragment) == (urlsplit(HUB).netloc, "", "")
        assert url.path.split("/")[3] == "resolve"
        assert not {".", ".."} & set(url.path.split("/"))


SCALARS = st.none() | st.integers() | st.text(max_size=3) | st.just("f" * 40)
SIBLINGS = st.lists(SCALARS | st.dictionaries(st.sampled_from(["rfilename", "size"]), SCALARS), max_size=3)


@examples(150)
@given(st.fixed_dictionaries({"sha": SCALARS, "siblings": SCALARS | SIBLINGS}))
def test_a_listing_is_read_whole_or_refused(listing):
    with suppress(Error):
        commit, sizes = read_listing(json.dumps(listing).encode(), HUB)
        assert commit == "f" * 40
        assert [{"rfilename": name, "size": size} for name, size in sizes.items()] == listing["siblings"]
        assert all(size >= 0 for size in sizes.values())


@examples(150)
@given(
    st.lists(st.tuples(st.integers(1, 200), st.integers(1, 4), st.booleans()), min_size=1, max_size=5), st.integers(0)
)
def test_the_ranges_of_the_shards_hold_every_row_once(shapes, seed):
    """Tensors in several parts, some with shuffled rows, lie in two files in any order, with gaps of any size."""
    random, tensors, sources = np.random.default_rng(seed), {}, {}
    runs = [(name, part) for name, (_, parts, _) in enumerate(shapes) for part in range(parts)]
    ends, starts = {"a": 0, "b": 0}, {}
    for name, part in random.permutation(runs).tolist():
        file = "ab"[random.integers(2)]
        starts[name, part] = file, ends[file] + int(random.choice([0, 1, 2, 5000]))
        ends[file] = starts[name, part][1] + shapes[name][0] * 64
    files = {file: random.bytes(size) for file, size in ends.items()}
    for name, (rows, parts, is_shuffled) in enumerate(shapes):
        order = (lambda i, j, own=random.permutation(rows): own[i:j]) if is_shuffled else None  # noqa: B008
        places = [starts[name, part] for part in range(parts)]
        tensors[name] = StoredTensor((rows * parts, 32), Q8)
        sources[name] = FileTensor(None, places, BLOCK_TYPES["BF16"], rows * parts, 32, order=order)

    found = {name: [] for name in tensors}
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(shards, "BATCH_BYTES", 20_000)
        for spans in shards.cut(tensors, sources):
            ranges, row_starts = shards.ranges_of(spans, sources)
            batch = b""
            for file, start, stop, place in ranges:
                batch = batch.ljust(place) + files[file][start:stop]
            for span, own in zip(spans, row_starts, strict=True):
                assert span.first_row == len(found[span.tensor]) and span.first_row % ROW_ALIGNMENT == 0
                assert not (own % 2).any()
                found[span.tensor] += [batch[start : start + 64] for start in own]
    for name, source in sources.items():
        rows = source.rows // len(source.parts)
        order = source.order(0, rows) if source.order else range(rows)
        assert found[name] == [files[file][start + row * 64 :][:64] for file, start in source.parts for row in order]


@pytest.fixture(scope="module")
def ranged():
    """pyweb/tab/repository.py, with a stand-in for the browser."""
    model_files = AsyncMock(HttpError=ConnectionError, ModelFile=Served, **{"without_merges.return_value": None})
    browser = {"pyweb.host.browser": AsyncMock(model_files=model_files), "pyweb.host.browser.model_files": model_files}
    with patch.dict(sys.modules, browser):
        return importlib.import_module("pyweb.tab.repository")


class Served(NamedTuple):
    data: bytes
    size: int

    async def read(self, start, stop, _):
        assert 0 <= start <= (self.size if stop is None else stop) <= self.size  # A server would answer 416.
        return MemoryBlob(memoryview(self.data[start:stop]))


@examples(40)
@given(st.sampled_from([None, "mixed.gguf"]), st.integers(1, 30_000), st.data())
def test_a_header_that_is_fetched_in_ranges_reads_as_from_the_disk(ranged, tmp_path_factory, gguf, first_bytes, data):
    name, folder = gguf or "model.safetensors", tmp_path_factory.getbasetemp() / f"ranged-{gguf}"
    files = {gguf: (DATA / "gguf" / gguf).read_bytes()} if gguf else contents(TINY / "llama")
    changes = data.draw(
        st.lists(st.tuples(st.integers(0, 24) | st.integers(0, 12_000), st.integers(0, 255)), max_size=1)
    )
    files[name] = spoilt(files[name], changes)[: data.draw(st.none() | st.none() | st.integers(0, 20_000))]
    write(folder, files)

    def outcome(repository):
        try:
            plan = plan_of(checked_conversion(repository, gguf, "it", "auto"), "it")
        except Error as error:
            return str(error)
        return plan.files, plan.tensors, {key: getattr(each, "parts", None) for key, each in plan.sources.items()}

    tab = ranged.TabRepository("it", "1", {key: Served(each, len(each)) for key, each in files.items()}, None)
    with patch.object(ranged, "_FIRST_HEADER_BYTES", first_bytes):
        assert asyncio.run(tab.run(lambda: outcome(tab))) == outcome(LocalRepository(folder, "it", gguf=gguf))
