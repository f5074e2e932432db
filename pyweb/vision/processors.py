"""Image processors. They only plan, from an image's size: how it is resized and tiled, and the text that stands for it.

The arithmetic is that of Transformers' processors, rounding included, since it decides the prompt's tokens.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from pyweb.errors import BadArgument, LoadError, Unsupported
from pyweb.host.image_files import Size
from pyweb.nn.config import Config
from pyweb.nn.ops.pixels import FILTERS, Normalization
from pyweb.weights.parsing import is_positive

_FILE = "preprocessor_config.json"
MAX_PATCHES = 1 << 16
"""The most patches in a tile, which is what Qwen3.5 gives an image of 16 megapixels."""


class Tile(NamedTuple):
    """A part of a resized image whose patches attend to each other."""

    image: int
    """An index into `Layout.sizes`."""
    left: int
    top: int
    columns: int
    rows: int
    """These two count patches."""


class Layout(NamedTuple):
    sizes: tuple[Size, ...]
    """The image is resized to each of these in turn."""
    tiles: tuple[Tile, ...]
    text: str
    """What takes the place of the chat template's image token. It has that token once for each of the tower's rows."""


class Processor:
    """A patch is `patch` pixels a side, and a square of `merge` patches a side becomes one token."""

    defaults: Mapping[str, Any]

    def __init__(self, settings: Mapping[str, Any], patch: int, merge: int) -> None:
        self.config = config = Config(settings, _FILE).over(Config(self.defaults))
        self.patch, self.merge = patch, merge
        self.filter = config.get("resample", int)
        if self.filter not in FILTERS:
            raise Unsupported(f"resample in {_FILE} is {self.filter}; pyweb runs {', '.join(map(str, FILTERS))}")
        rescale = config.number("rescale_factor", 1 / 255) if config.flag("do_rescale", True) else 1.0
        normalizes = config.flag("do_normalize", True)
        mean = self._colours("image_mean") if normalizes else (0.0,) * 3
        deviation = self._colours("image_std") if normalizes else (1.0,) * 3
        if not all(deviation):
            raise LoadError(f"image_std in {_FILE} has a zero; use the file that the model was published with")
        self.normalization = Normalization(rescale, mean, deviation)

    def layout(self, size: Size, token: str, max_pixels: int | None = None) -> Layout:
        raise NotImplementedError

    def _colours(self, name: str) -> tuple[float, ...]:
        values = self.config.get(name, list)
        if len(values) != 3 or not all(value == 0 or is_positive(value) for value in values):
            raise LoadError(f"{name} in {_FILE} is {values!r:.60}; it must be three numbers, none below zero")
        return tuple(map(float, values))


class Idefics3Processor(Processor):
    """Stretches an image to a whole number of square tiles, and adds one more tile with all of it."""

    defaults = {  # noqa: RUF012 (never changed)
        "resample": 1,
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
        "size": {"longest_edge": 4 * 364},
        "max_image_size": {"longest_edge": 364},
    }
    _LONGEST_EDGE = 4096

    def __init__(self, settings: Mapping[str, Any], patch: int, merge: int) -> None:
        super().__init__(settings, patch, merge)
        config, size = self.config, self.config.section("size")
        self._tile = config.section("max_image_size").size("longest_edge", most=patch * math.isqrt(MAX_PATCHES))
        self._splits, self._resizes = config.flag("do_image_splitting", True), config.flag("do_resize", True)
        self._longest = size.size("longest_edge") if self._resizes else 0
        if self._tile < patch or self._tile // patch % merge:
            cause = f"{_FILE} has tiles of {self._tile} pixels, whose patches of {patch} do not merge by {merge}"
            raise LoadError(f"{cause}; use the file that the model was published with")

    def layout(self, size: Size, token: str, max_pixels: int | None = None) -> Layout:
        """`max_pixels` changes nothing, since every image is brought to the same longest edge."""
        tile, side = self._tile, self._tile // self.patch
        sizes = [self._fitted(size)] if self._resizes else []
        tiles, text, around = [], "", "<fake_token_around_image>"
        tokens = token * (side // self.merge) ** 2
        if self._splits and max(whole := self._in_whole_tiles(sizes[-1] if sizes else size)) > tile:
            sizes += [] if whole in sizes else [whole]
            for row in range(whole.height // tile):
                for column in range(whole.width // tile):
                    tiles.append(Tile(len(sizes) - 1, column * tile, row * tile, side, side))
                    text += f"{around}<row_{row + 1}_col_{column + 1}>{tokens}"
                text += "\n"
            text += "\n"
        tiles.append(Tile(len(sizes), 0, 0, side, side))
        return Layout((*sizes, Size(tile, tile)), tuple(tiles), f"{text}{around}<global-img>{tokens}{around}")

    def _fitted(self, size: Size) -> Size:
        """Scales the longer side to the processor's longest edge, and rounds the shorter up to an even number."""
        width, height = _with_longest_edge(size, self._longest)
        if size.width >= size.height:
            size = Size(width, max(height + height % 2, 1))
        else:
            size = Size(max(width + width % 2, 1), height)
        if max(size) > self._LONGEST_EDGE:
            size = Size(*(max(side, 1) for side in _with_longest_edge(size, self._LONGEST_EDGE)))
        return size

    def _in_whole_tiles(self, size: Size) -> Size:
        scaled = _with_longest_edge(size, math.ceil(max(size) / self._tile) * self._tile)
        return Size(*(max(math.ceil(side / self._tile), 1) * self._tile for side in scaled))


class Qwen2VlProcessor(Processor):
    """Keeps an image's proportions, and as far as its bounds allow its resolution. The whole image is one tile."""

    defaults = {  # noqa: RUF012 (never changed)
        "resample": 3,
        "image_mean": [0.48145466, 0.4578275, 0.40821073],
        "image_std": [0.26862954, 0.26130258, 0.27577711],
        "size": {"shortest_edge": 56 * 56, "longest_edge": 28 * 28 * 1280},
    }
    _WIDEST = 200

    def __init__(self, settings: Mapping[str, Any], patch: int, merge: int) -> None:
        super().__init__(settings, patch, merge)
        config, size = self.config, self.config.section("size")
        if not config.flag("do_resize", True):
            raise Unsupported(f"do_resize in {_FILE} is false, so most images would not fit the patches; set it")
        # In spite of their names, the two edges are counts of pixels.
        self._least, self._most = (
            config.size(name, most=1 << 31) if config.has(name) else size.size(edge, most=1 << 31)
            for name, edge in (("min_pixels", "shortest_edge"), ("max_pixels", "longest_edge"))
        )

    def layout(self, size: Size, token: str, max_pixels: int | None = None) -> Layout:
        unit, most = self.patch * self.merge, min(self._most, max_pixels or self._most)
        if max(size) / min(size) > self._WIDEST:
            raise BadArgument(f"one side is over {self._WIDEST} times the other, which this model refuses; crop it")
        units, least = [round(side / unit) for side in size], min(self._least, most)
        if math.prod(units) * unit**2 > most:
            shrink = math.sqrt(math.prod(size) / most)
            units = [max(math.floor(side / shrink / unit), 1) for side in size]
        elif math.prod(units) * unit**2 < least:
            grow = math.sqrt(least / math.prod(size))
            units = [math.ceil(side * grow / unit) for side in size]
        columns, rows = (count * self.merge for count in units)
        if columns * rows > MAX_PATCHES:
            raise BadArgument(f"it has {columns * rows:,} patches, and the limit is {MAX_PATCHES:,}; scale it down")
        resized = Size(columns * self.patch, rows * self.patch)
        return Layout((resized,), (Tile(0, 0, 0, columns, rows),), token * math.prod(units))


def _with_longest_edge(size: Size, longest: int) -> Size:
    ratio = size.width / size.height
    return Size(longest, int(longest / ratio)) if size.width >= size.height else Size(int(longest * ratio), longest)
