"""Takes the images out of a conversation, and after the chat template puts their tokens in."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pyweb.errors import BadArgument, Unsupported
from pyweb.text.limits import MAX_MESSAGES, check_count
from pyweb.text.messages import IMAGE_MARK
from pyweb.text.tokenizer import Tokenizer
from pyweb.vision.images import Image, naming_in_errors, read_image
from pyweb.vision.processors import Layout
from pyweb.vision.towers import Tower

MAX_IMAGES = 64
_KINDS = "image", "image_url", "input_image"  # Transformers', OpenAI's chat route's, and its Responses API's


class Part(NamedTuple):
    where: str
    fields: Mapping[str, Any]

    @property
    def name(self) -> str:
        """What an error calls the image: the name of its file, or else its place."""
        match self.fields.get("image"):
            case object(name=str(name)) if name:  # a Path or a pyweb.File
                return repr(name[:100])
        return f"in {self.where}"


@dataclass(frozen=True, eq=False)
class PromptImage:
    image: Image
    layout: Layout
    positions: NDArray[np.intp]
    """Where its rows go among the prompt's tokens."""
    grid_width: int
    """If the decoder's RoPE sees those rows as a grid, how many are in a line. Otherwise 0."""

    @cached_property
    def key(self) -> int:
        """Stands for each of its tokens in the prefix cache. It is far too large to be a token's id."""
        return int.from_bytes(b"\1" + self.image.digest + repr(self.layout.sizes).encode())


def take_images(prompt: Any) -> tuple[Any, list[Part]]:
    """The prompt with `IMAGE_MARK` for each image, and those parts. Anything malformed is left for `as_messages`."""
    if not isinstance(prompt, Sequence) or isinstance(prompt, str | bytes | bytearray) or len(prompt) > MAX_MESSAGES:
        return prompt, []
    parts: list[Part] = []

    def marked(part: object, where: str, role: object) -> object:
        if not (isinstance(part, Mapping) and part.get("type") in _KINDS):
            return part
        if role in ("system", "developer"):
            raise BadArgument(f"{where} is an image in a {role} message; move it to one of the user's")
        parts.append(Part(where, part))
        check_count(len(parts), MAX_IMAGES, "images")
        return IMAGE_MARK

    def without_images(index: int, message: object) -> object:
        if not (isinstance(message, Mapping) and isinstance(content := message.get("content"), list | tuple)):
            return message
        where, role = f"messages[{index}].content", message.get("role")
        return {**message, "content": [marked(part, f"{where}[{i}]", role) for i, part in enumerate(content)]}

    return [without_images(*each) for each in enumerate(prompt)], parts


class Placement:
    """The images of one prompt, as a tower's processor lays them out."""

    def __init__(self, parts: Sequence[Part], tower: Tower, tokenizer: Tokenizer) -> None:
        self._tower, self.token = tower, tokenizer.decode([tower.image_token])
        self._images = [read_image(_source(part), part.name) for part in parts]
        self._layouts: list[Layout] = []
        for part, image in zip(parts, self._images, strict=True):
            with naming_in_errors(image.name):
                self._layouts.append(tower.processor.layout(image.size, self.token, _max_pixels(part)))

    def expand(self, rendered: str) -> str:
        """The chat template writes one image token for each image, which becomes all of that image's tokens."""
        first, *rest = rendered.split(self.token)
        if len(rest) != len(self._images):
            cause = f"the model's chat template shows {len(rest)} of the {len(self._images)} images"
            raise Unsupported(f"{cause}; put them in the user's messages")
        return first + "".join(layout.text + after for layout, after in zip(self._layouts, rest, strict=True))

    def locate(self, tokens: list[int]) -> list[PromptImage]:
        """Finds each image's tokens in the tokens of what `expand` returned."""
        tower, counts = self._tower, [layout.text.count(self.token) for layout in self._layouts]
        positions = np.flatnonzero(np.array(tokens) == tower.image_token)
        if len(positions) != sum(counts):
            raise Unsupported(f"the model's tokenizer does not keep {self.token!r:.40} whole; use its published one")
        return [
            PromptImage(image, layout, own, layout.tiles[0].columns // tower.processor.merge * tower.rotates_decoder)
            for image, layout, own in zip(
                self._images, self._layouts, np.split(positions, np.cumsum(counts[:-1], dtype=int)), strict=True
            )
        ]


def _source(part: Part) -> object:
    for name in "image", "image_url", "url", "path":
        if (source := part.fields.get(name)) is not None:
            return source.get("url") if isinstance(source, Mapping) else source
    forms = '{"type": "image", "image": ...} or {"type": "image_url", "image_url": {"url": "data:..."}}'
    raise BadArgument(f"{part.where} holds no image; write it as {forms}")


def _max_pixels(part: Part) -> int | None:
    most = part.fields.get("max_pixels")
    if most is not None and not (type(most) is int and most > 0):
        raise BadArgument(f"its max_pixels is {most!r:.40}; give a whole number above zero")
    return most
