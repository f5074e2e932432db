"""Vision towers: vision transformers that turn an image's patches into rows that a decoder reads like tokens."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyweb.errors import LoadError
from pyweb.nn import Blueprint, Config, EncoderBlock, Mlp, ops
from pyweb.nn.graph import Tensor, Value
from pyweb.nn.ops.activations import ACTIVATIONS
from pyweb.nn.ops.pixels import mix_rows, patch_rows
from pyweb.vision.processors import MAX_PATCHES, Idefics3Processor, Processor, Qwen2VlProcessor, Tile
from pyweb.weights.formats import Floats

Integers = NDArray[np.int64]

_MAX_LAYERS = 1024


class Tower:
    """The base of all towers. The patches that merge into one token are consecutive rows, so merging moves none."""

    processor: Processor
    image_token: int
    embed: ops.Linear
    positions: Tensor
    """A learnt vector for each patch of a square grid, which is resampled to a tile's grid."""
    blocks: list[EncoderBlock]
    norm: ops.LayerNorm
    frames = 1
    """A tower for videos takes this many frames at a time, and an image is repeated to fill them."""
    rotations: Tensor | None = None
    """If the tower has RoPE, the table that `angles` fills for each image."""
    rotates_decoder = False
    """Whether the decoder's RoPE takes the row and the column of an image's token, in place of its position."""

    def __init__(self, config: Config, hidden: int, heads: int, rotated: bool) -> None:
        if hidden % heads or (rotated and hidden // heads % 4):
            raise LoadError(f"config.json has {heads} vision heads, which do not fit {hidden} channels; correct it")
        width = hidden // heads
        self.cache = ops.KvCache(ops.Heads(heads, heads, width, width**-0.5, width * rotated), MAX_PATCHES)
        self.width = config.section("text_config").hidden
        self.pixels = Tensor((0,), np.uint32)
        """The resized images that the patches are cut from."""

    def forward(self, origins: Value, corners: Value, shares: Value) -> Value:
        processor = self.processor
        patches = patch_rows(origins, self.pixels, processor.patch, self.frames, processor.normalization)
        x = ops.linear(patches, self.embed, residual=mix_rows(self.positions, corners, shares))  # [patches, hidden]
        for block in self.blocks:
            x = block(x)
        merged = processor.merge**2
        return self.project(ops.unfold(self.norm(x), merged, stride=merged))  # [tokens, the decoder's hidden]

    def inputs(self, tile: Tile, first_pixel: int, image_width: int) -> list[NDArray[Any]]:
        """The arguments of `forward` for a tile of the image that begins at `first_pixel` of `pixels`."""
        (rows, columns), patch, side = self._cells(tile), self.processor.patch, math.isqrt(self.positions.shape[0])
        origins = first_pixel + (tile.top + rows * patch) * image_width + tile.left + columns * patch
        y, x = self.grid_places(tile.rows, side)[rows], self.grid_places(tile.columns, side)[columns]
        # Bilinear interpolation between the four vectors around each place.
        corners, shares = [], []
        for down, right in (0, 0), (0, 1), (1, 0), (1, 1):
            row, column = np.floor(y) + down, np.floor(x) + right
            corners.append(np.minimum(row, side - 1) * side + np.minimum(column, side - 1))
            shares.append((1 - abs(y - row)) * (1 - abs(x - column)))
        return [
            np.stack([origins, np.full_like(origins, image_width)], axis=1).astype(np.uint32),
            np.stack(corners, axis=1).astype(np.uint32),
            np.stack(shares, axis=1).astype(np.float32),
        ]

    def grid_places(self, count: int, side: int) -> Floats:
        """Where `count` patches in a line lie on a line of `side` learnt positions."""
        raise NotImplementedError

    def project(self, merged: Value) -> Value:
        raise NotImplementedError

    def angles(self, tile: Tile) -> Floats:
        """`[patch, pair, cos or sin]`"""
        raise NotImplementedError

    def _cells(self, tile: Tile) -> tuple[Integers, Integers]:
        """The row and the column of each patch."""
        merge = self.processor.merge
        outer_row, outer_column, row, column = np.indices((tile.rows // merge, tile.columns // merge, merge, merge))
        return (outer_row * merge + row).ravel(), (outer_column * merge + column).ravel()


class Idefics3Tower(Tower):
    """SmolVLM's: SigLIP, a pixel shuffle, and one product."""

    def __init__(self, config: Config, processor: Mapping[str, Any], weights: Blueprint) -> None:
        vision, model = config.section("vision_config"), weights / "model.vision_model"
        hidden, inner = vision.size("hidden_size", 1152), vision.size("intermediate_size", 3072)
        super().__init__(config, hidden, vision.size("num_attention_heads", 16), rotated=False)
        patch, merge = vision.size("patch_size", 32), config.size("scale_factor", 2)
        eps, activation = vision.number("layer_norm_eps", 1e-6), _activation(vision)
        self.processor = Idefics3Processor(processor, patch, merge)
        self.image_token = config.get("image_token_id", int, 128_257)
        self.embed = model.convolution("embeddings.patch_embedding", 3, hidden, patch, patch, bias=True)
        side = vision.size("image_size", 224) // patch
        self.positions = model.array("embeddings.position_embedding.weight", side**2, hidden)

        def block(layer: Blueprint) -> EncoderBlock:
            qkv = (layer / "self_attn").linear(hidden, dict.fromkeys(["q_proj", "k_proj", "v_proj"], hidden), bias=True)
            mlp, norms = Mlp(layer / "mlp", hidden, inner, activation, "fc1", "fc2"), ("layer_norm1", "layer_norm2")
            return EncoderBlock(layer, self.cache, qkv, mlp, out="self_attn.out_proj", norms=norms, eps=eps)

        layers = vision.size("num_hidden_layers", 12, most=_MAX_LAYERS)
        self.blocks = [block(model / f"encoder.layers.{i}") for i in range(layers)]
        self.norm = model.layer_norm("post_layernorm", hidden, eps)
        self.connector = weights.linear(hidden * merge**2, {"model.connector.modality_projection.proj": self.width})

    def grid_places(self, count: int, side: int) -> Floats:
        return (np.arange(count) * side // count).astype(np.float32)

    def project(self, merged: Value) -> Value:
        return ops.linear(merged, self.connector)


class Qwen35Tower(Tower):
    """Qwen3.5's, which rotates half of each head by a patch's row and half by its column."""

    rotates_decoder = True

    def __init__(self, config: Config, processor: Mapping[str, Any], weights: Blueprint) -> None:
        vision, model = config.section("vision_config"), weights / "model.visual"
        vision.refuse("deepstack_visual_indexes")
        hidden, inner = vision.size("hidden_size", 1152), vision.size("intermediate_size", 4304)
        super().__init__(config, hidden, vision.size("num_heads", 16), rotated=True)
        patch, merge = vision.size("patch_size", 16), vision.size("spatial_merge_size", 2)
        self.frames, activation, eps = vision.size("temporal_patch_size", 2), _activation(vision), 1e-6
        self.processor = Qwen2VlProcessor(processor, patch, merge)
        self.image_token = config.get("image_token_id", int, 248_056)
        self.embed = model.convolution("patch_embed.proj", 3, hidden, self.frames, patch, patch, bias=True)
        self.positions = model.array("pos_embed.weight", vision.size("num_position_embeddings", 2304), hidden)
        half = self.cache.heads.width // 2
        theta = vision.section("rope_parameters").number("rope_theta", 10_000.0)
        self._frequencies = (theta ** (-np.arange(0, half, 2) / half)).astype(np.float32)
        self.rotations = Tensor((0, half, 2))

        def block(layer: Blueprint) -> EncoderBlock:
            qkv, norms = layer.linear(hidden, {"attn.qkv": 3 * hidden}, bias=True), ("norm1", "norm2")
            mlp = Mlp(layer / "mlp", hidden, inner, activation, "linear_fc1", "linear_fc2")
            return EncoderBlock(
                layer, self.cache, qkv, mlp, out="attn.proj", norms=norms, eps=eps, rotations=self.rotations
            )

        self.blocks = [block(model / f"blocks.{i}") for i in range(vision.size("depth", 27, most=_MAX_LAYERS))]
        self.norm, merged = model.layer_norm("merger.norm", hidden, eps), hidden * merge**2
        self.up = model.linear(merged, {"merger.linear_fc1": merged}, bias=True)
        self.down = model.linear(merged, {"merger.linear_fc2": self.width}, bias=True)

    def grid_places(self, count: int, side: int) -> Floats:
        return np.linspace(0, side - 1, count, dtype=np.float32)

    def project(self, merged: Value) -> Value:
        return ops.linear(ops.linear(merged, self.up, activation="gelu"), self.down)

    def angles(self, tile: Tile) -> Floats:
        angles = np.hstack([np.outer(axis.astype(np.float32), self._frequencies) for axis in self._cells(tile)])
        return np.stack([np.cos(angles), np.sin(angles)], axis=-1)


TOWERS = {"idefics3": Idefics3Tower, "smolvlm": Idefics3Tower, "qwen3_5": Qwen35Tower, "qwen3_5_moe": Qwen35Tower}
"""By the `model_type` of the whole model."""


def has_tower(settings: Mapping[str, Any]) -> bool:
    return str(settings.get("model_type")) in TOWERS


def wants_parts(settings: Mapping[str, Any]) -> bool:
    """SmolVLM's published chat templates go through a message's content part by part, and so drop a string."""
    return TOWERS.get(str(settings.get("model_type"))) is Idefics3Tower


def build_tower(settings: Mapping[str, Any], processor: Mapping[str, Any]) -> tuple[Tower, Blueprint]:
    """The tower that a `config.json` and its image processor's settings describe, and the weights that it needs."""
    blueprint = Blueprint(settings["model_type"], MAX_PATCHES, embeds=True)
    return TOWERS[blueprint.family](Config(settings), processor, blueprint), blueprint


def _activation(vision: Config) -> str:
    return vision.choice("hidden_act", ACTIVATIONS, "gelu_pytorch_tanh")
