"""What a tab reads of addresses and of the Hub's listings, and how it cuts a model into ranges."""

import json
from contextlib import suppress
from urllib.parse import urlsplit

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pyweb.errors import Error
from pyweb.tab import shards
from pyweb.tab.address import HUB, HubModel, hub_model, read_listing
from pyweb.weights.formats import Q8
from pyweb.weights.gguf.blocks import BLOCK_TYPES
from pyweb.weights.manifest import ROW_ALIGNMENT, StoredTensor
from pyweb.weights.plan import FileTensor

seeded = settings(derandomize=True, deadline=None, max_examples=150, database=None)


@pytest.fixture(autouse=True, scope="module")
def usual_hub():
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("HF_ENDPOINT", raising=False)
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


@seeded
@given(st.lists(st.sampled_from([*"ab/.:?#@[%\\é", "..", "%2F", "%2e", "/resolve/", ".gguf", "a/b"])), st.booleans())
def test_an_address_never_leads_a_token_off_its_repository(parts, is_url):
    if model := hub_model(f"{HUB}/" * is_url + "".join(parts), None):
        url = urlsplit(model.file_url(model.gguf or "config.json"))
        assert (url.netloc, url.query, url.fragment) == (urlsplit(HUB).netloc, "", "")
        assert url.path.split("/")[3] == "resolve"
        assert not {".", ".."} & set(url.path.split("/"))


SCALARS = st.none() | st.integers() | st.text(max_size=3) | st.just("f" * 40)
SIBLINGS = st.lists(SCALARS | st.dictionaries(st.sampled_from(["rfilename", "size"]), SCALARS), max_size=3)


@seeded
@given(st.fixed_dictionaries({"sha": SCALARS, "siblings": SCALARS | SIBLINGS}))
def test_a_listing_is_read_whole_or_refused(listing):
    with suppress(Error):
        commit, sizes = read_listing(json.dumps(listing).encode(), HUB)
        assert commit == "f" * 40
        assert [{"rfilename": name, "size": size} for name, size in sizes.items()] == listing["siblings"]
        assert all(size >= 0 for size in sizes.values())


@seeded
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
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(shards, "BATCH_BYTES", 20_000)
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
