"""What `export` replaces, and what it leaves alone."""

import pytest

import pyweb
from pyweb.server.export import RECORD, write_site
from tests.cli.support import error_of
from tests.server.support import contents, write


def test_an_export_replaces_an_earlier_one_and_a_failed_one_keeps_it(tmp_path):
    out = tmp_path / "site"
    write_site({"index.html": b"1", "packs/old/shard": b"old"}, out)
    write_site({"index.html": b"2"}, out)
    assert set(contents(out)) == {"index.html", RECORD}

    def fill_the_disk(stage, done, total):
        if done:
            raise OSError(28, "No space left on device")

    with pytest.raises(pyweb.LoadError, match="No space left"):
        write_site({"index.html": b"3", "more": b""}, out, fill_the_disk)
    assert (out / "index.html").read_bytes() == b"2"
    assert list(tmp_path.iterdir()) == [out]


@pytest.mark.parametrize(
    ("exported", "theirs"),
    [
        (False, {"thesis.tex": "mine"}),
        (False, {"index.html": "mine", "site.json": "{}"}),
        (False, {RECORD: "mine"}),
        (True, {"CNAME": "mine"}),
        (True, {".git/HEAD": "mine"}),
        (True, {"index.html": "edited"}),
    ],
)
def test_a_folder_with_anything_of_the_users_is_left_as_it_is(tmp_path, exported, theirs):
    out = tmp_path / "site"
    if exported:
        write_site({"index.html": b"1"}, out)
    write(out, theirs)
    before = contents(out)
    with pytest.raises(pyweb.BadArgument, match="|".join(theirs)):
        write_site({"index.html": b"2"}, out)
    assert contents(out) == before


def test_a_file_that_appears_during_the_export_is_kept(tmp_path):
    out = tmp_path / "site"
    with pytest.raises(pyweb.BadArgument, match="late"):
        write_site({"index.html": b""}, out, lambda *_: write(out, {"late": "mine"}))
    assert contents(out) == {"late": b"mine"}


def test_the_command_refuses_a_bad_place_before_it_looks_for_the_model():
    assert "current folder" in error_of("export", ".", "--model", "./missing")
    assert "is a file" in error_of("export", "README.md", "--model", "./missing")
