"""Reading images, and the sizes that the processors give them."""

import base64
import io
import json
import math
import sys
from contextlib import suppress
from itertools import groupby

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import pyweb
from pyweb.host import pillow
from pyweb.host.image_files import Size, orientation_of, read_header, without_metadata
from pyweb.vision.images import MAX_FILE_BYTES, read_image
from pyweb.vision.processors import Idefics3Processor, Qwen2VlProcessor
from tests.damage import edited, or_refused, stored
from tests.text.properties import examples
from tests.vision.pictures import SMOOTH, UPRIGHT, chunk, files, png, turned, untidy_files
from tests.vision.support import VISION
from tools.common.pictures import encoded

FILES = list(files())
ONLY_NATIVE = [
    ("TIFF", turned(UPRIGHT, 6, "TIFF"), UPRIGHT, 0),
    ("AVIF", turned(SMOOTH, 6, "AVIF", quality=100, subsampling="4:4:4"), SMOOTH, 6),
]
BY_NAME = {name: data for name, data, *_ in [*FILES, *ONLY_NATIVE, *untidy_files()]}


async def shown(source):
    image = read_image(source, "'it'")
    return np.frombuffer((await image.pixels()).read(), np.uint8).reshape(*image.size[::-1], 4)[..., :3].astype(int)


async def test_files_and_pillows_images_come_out_as_a_viewer_shows_them():
    for name, data, expected, tolerance in FILES + ONLY_NATIVE:
        for source in data, Image.open(io.BytesIO(data)):
            assert np.abs(await shown(source) - expected).max() <= tolerance, name


async def test_an_untidy_file_is_shown_and_half_a_picture_is_not():
    for name, data, expected, tolerance in untidy_files():
        assert np.abs(await shown(data) - expected).max() <= tolerance, name
    for whole in encoded(UPRIGHT), encoded(UPRIGHT, "JPEG"), encoded(UPRIGHT, "JPEG", progressive=True):
        with pytest.raises(pyweb.BadArgument, match="damaged or unfinished"):
            await shown(whole[:-40])


async def test_every_form_of_one_picture_gives_the_same_pixels(tmp_path):
    (path := tmp_path / "a.jpg").write_bytes(data := encoded(UPRIGHT))
    wrapped, unpadded = base64.encodebytes(data).decode(), base64.urlsafe_b64encode(data).decode().rstrip("=")
    urls = [f"data:image/jpeg;base64,{wrapped}", f"DATA:;BASE64,{unpadded}"]
    for source in bytearray(data), path, pyweb.File("a", data), np.asfortranarray(UPRIGHT), *urls:
        assert (await shown(source) == UPRIGHT).all()


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (png(8193, 8192, 8, 2, []), "8,193 × 8,192 pixels, and the limit is 67,108,864"),
        (png(12_000, 12_000, 8, 2, []), "12,000 × 12,000 pixels"),
        (png(30_000, 30_000, 8, 2, []), "pixels, and the limit is 67,108,864"),
        (png(32_001, 1, 8, 2, []), "32,000 a side"),
        (np.zeros((0, 4, 3), np.uint8), "no pixels"),
        (np.zeros((3, 4, 4), np.float32), r"float32 \[3, 4, 4\]; give uint8"),
        (Image.new("F", (2, 2)), "32 bits"),
        (b"\0\0\0\x18ftypheic", "format is HEIC; save it as PNG"),
        (b'<?xml version="1.0"?>\n<svg/>', "format is SVG"),
        (b"", "no known format"),
        (encoded(UPRIGHT)[:20], "damaged or unfinished PNG"),
        ("photo.png", "opens no path"),
        ("data:image/png,abc", "not in base64"),
        ("data:image/png;base64,a!é", "not in base64"),
        ([[[0, 0, 0]]], "type list"),
        (VISION / "missing.png", "No such file"),
        (VISION / "a\0.png", "no file's name"),
        (encoded(UPRIGHT)[:-12] + chunk(b"IDAT", b"") * 100_000, "over 100,000 pieces"),
        (b"\xff\xd8" + b"\xff\xe5\0\2" * 100_001, "over 100,000 pieces"),
        (b"GIF89a\1\0\1\0\0\0\0!\xfe" + b"\1a" * 100_001, "over 100,000 pieces"),
        (b"RIFF\0\0\0\0WEBPVP8X" + bytes(900_000), "over 100,000 pieces"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.filterwarnings("error")
def test_what_cannot_be_used_is_refused_from_its_header(source, cause):
    with pytest.raises((pyweb.BadArgument, pyweb.Unsupported), match=f"cannot use the image 'it': .*{cause}"):
        read_image(source, "'it'")


def test_the_limits_themselves_pass_and_a_larger_file_does_not(tmp_path):
    assert read_image(png(8192, 8192, 8, 2, []), "'it'").size == (8192, 8192)
    with (path := tmp_path / "large.png").open("wb") as file:
        file.write(encoded(UPRIGHT))
        file.truncate(MAX_FILE_BYTES + 1)
    with pytest.raises(pyweb.BadArgument, match="over 64 MiB"):
        read_image(path, "'it'")


def test_without_pillow_a_file_says_what_to_install_and_an_array_works(monkeypatch):
    data = encoded(UPRIGHT)
    monkeypatch.setitem(sys.modules, "PIL", None)
    with pytest.raises(pyweb.Unsupported, match=r"pyweb\[images\]"):
        read_image(data, "'it'")
    assert read_image(UPRIGHT, "'it'").size == (24, 16)


def test_a_tabs_reading_of_headers_agrees_with_pillow():
    for name, data, *_ in FILES:
        header, image, bare = (
            read_header(data),
            Image.open(io.BytesIO(data)),
            Image.open(io.BytesIO(without_metadata(data))),
        )
        assert (header[:2], orientation_of(data[header.exif])) == (image.size, image.getexif().get(0x0112, 1)), name
        assert (bare.tobytes(), orientation_of(bare.info.get("exif", b""))) == (image.tobytes(), 1), name


@examples(300)
@given(st.sampled_from(list(BY_NAME)), st.integers(0, 60) | st.integers(0, 1500), st.binary(max_size=4), st.booleans())
@pytest.mark.filterwarnings("ignore")
def test_a_damaged_file_is_read_or_refused(name, at, noise, is_cut):
    data = BY_NAME[name][:at] + noise + (b"" if is_cut else BY_NAME[name][at + len(noise) :])
    with suppress(pyweb.BadArgument, pyweb.Unsupported):
        assert 1 <= orientation_of(data[read_header(data).exif]) <= 8
        assert read_header(without_metadata(data))[:2] == read_header(data)[:2]
    with suppress(pyweb.BadArgument, pyweb.Unsupported):
        size = read_image(data, "'it'").size
        assert math.prod(size) > 1 << 16 or len(pillow.decode(data)) == 4 * math.prod(size) > 0


def test_the_processors_resize_as_transformers_does():
    recorded = json.loads((VISION / "layouts.json").read_text("utf-8"))
    for case in recorded["cases"]:
        processor = {"idefics3": Idefics3Processor, "qwen": Qwen2VlProcessor}[case["processor"]](
            case["settings"], 16, 2
        )
        for size, expected in zip(recorded["sizes"], case["resized"], strict=True):
            found = [list(each) for each, _ in groupby(processor.layout(Size(*size), "<image>").sizes)]
            assert found == expected, (case["settings"], size)


SETTINGS = {
    Idefics3Processor: stored(VISION / "idefics3" / "processor_config.json")["image_processor"],
    Qwen2VlProcessor: stored(VISION / "qwen3_5_vision" / "preprocessor_config.json"),
}
SIDES = st.integers(1, 40) | st.integers(1, 32_000)


@examples(150)
@given(st.sampled_from(list(SETTINGS)), SIDES, SIDES, st.data())
def test_any_settings_and_size_give_tiles_inside_their_images_or_an_error(kind, width, height, data):
    with or_refused():
        layout = kind(data.draw(edited(SETTINGS[kind])), 4, 2).layout(Size(width, height), "@")
        assert all(1 <= side <= 1 << 16 for size in layout.sizes for side in size)
        for tile in layout.tiles:
            size = layout.sizes[tile.image]
            assert tile.left + 4 * tile.columns <= size.width and tile.top + 4 * tile.rows <= size.height
        assert 4 * layout.text.count("@") == sum(tile.columns * tile.rows for tile in layout.tiles) > 0
