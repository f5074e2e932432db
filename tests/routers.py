"""A tiny pack with random DASH routers, which need not be good to be run right."""

import numpy as np

from pyweb.sources import open_pack
from pyweb.weights.formats import F16, F32
from pyweb.weights.manifest import StoredTensor
from pyweb.weights.pack import TOKENIZER
from pyweb.weights.quantize import encode
from pyweb.weights.routing import ROUTERS, Routing
from pyweb.weights.writer import PackWriter
from tests.support import TINY

# A token reads at most 64 rows, so that a short prompt is already sparse. The first layer stays dense.
SMALL = Routing(layers=("model.layers.1.self_attn",), width=16, block=16, top_k=3, local_blocks=1)
TOKENS = np.random.default_rng(0).integers(3, 300, 130).tolist()


async def write_routed_pack(folder, routing=SMALL, sigma=2.0):
    pack, writer, random = await open_pack(TINY / "llama", "f16"), PackWriter(folder), np.random.default_rng(0)
    for name in "config.json", "tokenizer_config.json", "chat_template.jinja", TOKENIZER:
        writer.add_file(name, (TINY / "llama" / name).read_bytes())
    writer.add_file(ROUTERS, routing.encode())
    async for piece in pack.slices():
        planes = {
            name: np.frombuffer(blob.read(), np.uint8).reshape(piece.rows, -1) for name, blob in piece.planes.items()
        }
        writer.add_tensor(piece.name, pack.tensors[piece.name], lambda *_, planes=planes: planes)
    for layer in routing.layers:
        tensors = {name: random.normal(0, 0.3, routing.width) for name in ("q_norm", "k_norm", "head_cls")}
        tensors |= {
            "qk_proj.weight": random.normal(0, 0.1, (2 * routing.width, 96)),
            "constants": np.array([3, 1e-3, sigma]),
        }
        for name, values in tensors.items():
            stored = StoredTensor(values.shape, F16 if values.ndim == 2 else F32)
            planes = encode(stored.format, np.atleast_2d(values).astype(np.float32))
            writer.add_tensor(f"{layer}.router.{name}", stored, lambda *_, planes=planes: planes)
    writer.finish("routed", "f16")
    return folder
