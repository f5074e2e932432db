"""The images among a sequence's tokens: their keys in the prefix cache, their rows, and their places for RoPE."""

from collections.abc import Iterable, Iterator

import numpy as np

from pyweb.nn.step import GIVEN, Rows
from pyweb.vision.parts import PromptImage
from pyweb.weights.formats import Floats


class SequenceImages:
    def __init__(self, images: Iterable[PromptImage]) -> None:
        self._images = list(images)
        self.ends = [int(image.positions[-1]) + 1 for image in self._images]
        self.encoded: dict[PromptImage, Floats] = {}
        self.awaited: list[PromptImage] = []
        """The images that must be encoded before the scheduler can seat the sequence."""
        self.seconds = 0.0
        """The time that encoding has taken."""
        self.lag = sum(map(_lag, self._images))
        """The `Row.lag` of every token after the last image."""

    def keyed(self, tokens: list[int]) -> list[int]:
        """A copy of the tokens, with each image's key in place of its own."""
        keyed = list(tokens)
        for image in self._images:
            for position in image.positions.tolist():
                keyed[position] = image.key
        return keyed

    def missing(self, cached: int) -> list[PromptImage]:
        """The images that are not encoded, and that reach past the first `cached` tokens."""
        reaching = (image for image, end in zip(self._images, self.ends, strict=True) if end > cached)
        return [image for image in reaching if image not in self.encoded]

    def place(self, rows: Rows) -> Iterator[tuple[int, Floats]]:
        """Marks the images' rows in a chunk of the prompt. Yields each run of them: its first index, and its values."""
        positions = rows["position"].astype(np.intp)
        for image, end in zip(self._images, self.ends, strict=True):
            rows["lag"][positions >= end] += _lag(image)
            start, stop = np.searchsorted(image.positions, [positions[0], positions[-1] + 1])
            if start == stop:
                continue
            own = np.arange(start, stop)
            indices = image.positions[own] - positions[0]
            rows["token"][indices] = GIVEN
            if image.grid_width:
                rows["lag"][indices] += own.astype(np.uint32)
                rows["cell"][indices] = own // image.grid_width << 16 | own % image.grid_width
            cuts = np.flatnonzero(np.diff(indices) > 1) + 1
            yield from zip(indices[[0, *cuts]].tolist(), np.split(self.encoded[image][start:stop], cuts), strict=True)


def _lag(image: PromptImage) -> int:
    """A grid of tokens takes only as much of RoPE's time as its longer side."""
    tokens, width = len(image.positions), image.grid_width
    return tokens - max(width, tokens // width) if width else 0
