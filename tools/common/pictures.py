"""Pictures that are drawn here, for fixtures, tests and benchmarks."""

import io

import numpy as np
from PIL import Image, ImageDraw


def texture(width: int, height: int, seed: int = 0) -> np.ndarray:
    """Gradients with noise, in integers only, so that every platform draws the same."""
    y, x, colour = np.indices((height, width, 3), np.uint32)
    noise = ((x * 73_856_093 + y * 19_349_663 + (colour + seed) * 83_492_791) * 2_654_435_761) >> 26
    return ((x * (colour + 1) * 200 // width + y * (3 - colour) * 150 // height + seed * 90 + noise) % 256).astype("u1")


def landscape(width: int, height: int) -> Image.Image:
    """A red house and a tree under the sun."""
    image = Image.new("RGB", (width, height), "skyblue")
    draw = ImageDraw.Draw(image)

    def at(*percents: int) -> list[int]:
        return [percent * (height if index % 2 else width) // 100 for index, percent in enumerate(percents)]

    draw.rectangle(at(0, 70, 100, 100), "forestgreen")
    draw.ellipse(at(78, 6, 92, 24), "yellow")
    draw.rectangle(at(20, 45, 50, 80), "firebrick")
    draw.polygon(at(16, 45, 54, 45, 35, 22), "saddlebrown")
    draw.rectangle(at(32, 60, 38, 80), "white")
    draw.rectangle(at(68, 55, 71, 82), "saddlebrown")
    draw.ellipse(at(60, 32, 79, 60), "darkgreen")
    return image


def sign(text: str, width: int, height: int) -> Image.Image:
    image = Image.new("RGB", (width, height), "white")
    ImageDraw.Draw(image).text((width / 2, height / 2), text, "black", anchor="mm", font_size=height // 3)
    return image


def encoded(image: Image.Image | np.ndarray, format: str = "PNG", **options: object) -> bytes:
    file = io.BytesIO()
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(file, format, **options)
    return file.getvalue()
