"""Every release must run tests/data/pack_v1, so never write it again: a later format gets a fixture of its own.

It is the tiny Llama in q4tp, in several shards, with random routers. Its logits are those of the release that wrote it.
"""

import shutil

import numpy as np
import pytest

import pyweb.sync
from pyweb.errors import Unsupported
from tests.support import DATA, LOGITS_TOLERANCE, relative_error
from tests.weights.support import editing, load, refused

PACK = DATA / "pack_v1"
EXPECTED = dict(np.load(PACK / "expected.npz"))


def test_the_fixture_holds_what_it_is_meant_to_freeze():
    pack = load(PACK)
    assert {tensor.format.name for tensor in pack.tensors.values()} == {"q4tp", "q8", "f16", "f32"}
    assert any(span.first_row for shard in pack.manifest.shards for span in shard.slices)
    assert relative_error(EXPECTED["dash"], EXPECTED["dense"]) > 10 * LOGITS_TOLERANCE


@pytest.mark.parametrize(("attention", "device"), [("dense", "cpu"), ("dash", "cpu"), ("dash", "gpu")])
def test_it_gives_the_stored_logits(attention, device):
    with pyweb.sync.load(PACK, device=device, attention=attention) as model:
        logits = model.logits(EXPECTED["token_ids"].tolist(), last=len(EXPECTED[attention]))
    assert relative_error(logits, EXPECTED[attention]) < LOGITS_TOLERANCE


def test_it_gives_the_stored_reply():
    with pyweb.sync.load(PACK, device="cpu") as model:
        reply = model.generate("Why is the sky blue?", temperature=0, max_tokens=8)
    assert (reply.usage.prompt_tokens, list(reply.token_ids)) == (22, [271, 271, 252, 271, 271, 271, 271, 122])


@pytest.mark.parametrize("place", ["folder", "url", "hub"])
def test_a_pack_of_a_newer_version_says_to_upgrade(place, hub, tmp_path, pyweb):
    folder = shutil.copytree(PACK, tmp_path / "newer")
    with editing(folder / "manifest.json") as manifest:
        manifest.update(version=1000, shards="laid out anew")
    hub.publish("acme/newer", folder)
    source = {"folder": folder, "url": hub.host(folder), "hub": "acme/newer"}[place]
    with refused("pack version 1000.*upgrade pyweb", Unsupported):
        load(source)
    assert "upgrade pyweb" in pyweb("run", "--model", source, "--device", "cpu", "Hi", fails=True)
    assert not hub.fetched(".safetensors")
