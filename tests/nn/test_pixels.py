"""Resizing on a device, against Pillow, bit for bit."""

import numpy as np
from PIL import Image

from pyweb import host
from pyweb.engine import resize as resizing
from pyweb.host.image_files import Size
from pyweb.nn.graph import Tensor
from tests.nn.rig import only_on


def check_resizes(rig, monkeypatch):
    monkeypatch.setattr(resizing, "_BAND_PIXELS", 2000)
    sizes = [Size(40, 131), Size(40, 17), Size(70, 17), Size(1, 1)]
    for filter in Image.Resampling.LANCZOS, Image.Resampling.BICUBIC, Image.Resampling.BILINEAR:
        image = Image.fromarray(np.random.default_rng(filter).integers(0, 2, (61, 203, 3), np.uint8) * 255)
        pixels, target = host.as_blob(image.tobytes("raw", "RGBX")), Tensor((0,), np.uint32)
        firsts = rig.loop.run(resizing.resize(rig.workspace, pixels, Size(*image.size), sizes, filter, target))
        for size, first in zip(sizes, firsts, strict=True):
            image = image.resize(size, filter)
            found = rig.read(target)[first:][: size.width * size.height].view(np.uint8)
            np.testing.assert_array_equal(found.reshape(size.height, size.width, 4)[..., :3], image)


def test_the_reference(cpu, monkeypatch):
    check_resizes(cpu, monkeypatch)


@only_on("naga-portable", "tint-portable")
def test_the_kernel(gpu, monkeypatch):
    check_resizes(gpu, monkeypatch)
