"""Every release must run the fixtures named v1, so never write them again: a later format gets fixtures of its own.

pack_v1 is the tiny Llama in q4tp, in several shards, with random routers. Its logits are those of the release that
wrote it. The other packs are the tiny granitemoe, whisper and bert_reranker in f16.
"""

import json
import shutil

import numpy as np
import pytest

import pyweb.sync
from pyweb.errors import Unsupported
from pyweb.weights.formats import GGML
from tests.support import DATA, LOGITS_TOLERANCE, TINY, relative_error, transformers_logits
from tests.weights.support import editing, load, refused
from tools.common.whisper import syllables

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


def test_a_pack_with_experts_gives_transformers_logits():
    tokens, expected = transformers_logits("granitemoe")
    with pyweb.sync.load(DATA / "pack_v1_experts", device="cpu") as model:
        assert relative_error(model.logits(tokens), expected) < LOGITS_TOLERANCE


def test_a_rerankers_pack_gives_sentence_transformers_scores():
    recorded = json.loads((DATA / "reranked.json").read_text("utf-8"))
    with pyweb.sync.load(DATA / "pack_v1_reranker", device="cpu") as model:
        scores = model.rerank(recorded["queries"][0], recorded["documents"])
    np.testing.assert_allclose(scores, recorded["scores"]["bert_reranker"][0], atol=5e-4, rtol=0)


def test_a_speech_pack_gives_the_transcript_of_its_checkpoint():
    def transcript(source):
        with pyweb.sync.load(source, quant="f16", device="cpu") as model:
            return model.transcribe(syllables(2.7, 1))

    expected = transcript(TINY / "whisper")
    assert expected.segments and transcript(DATA / "pack_v1_whisper") == expected


@pytest.mark.parametrize("format", GGML, ids=lambda format: format.name)
def test_the_planes_of_ggufs_types_keep_their_layout(format):
    """The planes are random blocks, repacked. The weights are what the `gguf` library reads from those blocks."""
    stored = np.load(DATA / "gguf" / "planes_v1.npz")
    weights = stored[f"{format.name} weights"]
    planes = {plane: stored[f"{format.name} {plane}"] for plane in format.row_bytes(weights.shape[1])}
    np.testing.assert_array_equal(format.decode(planes), weights)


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
