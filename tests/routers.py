"""A tiny pack with random DASH routers, which need not be good to be run right."""

import shutil

import numpy as np

from pyweb.loader import open_pack
from pyweb.weights.dash import DashConfig
from tests.support import TINY
from tools.common.synthetic import add_random_routers

# A token reads at most 64 rows, so that a short prompt is already sparse. The first layer stays dense.
SMALL = DashConfig(layers=("model.layers.1.self_attn",), width=16, block=16, top_k=3, local_blocks=1)
TOKENS = np.random.default_rng(0).integers(3, 300, 130).tolist()


async def write_routed_pack(folder, dash=SMALL, sigma=2.0, family="llama"):
    pack, folder = await open_pack(TINY / family, "f16"), folder / "routed"
    shutil.copytree(pack.folder.location, folder)
    add_random_routers(folder, dash, pack.config.get("text_config", pack.config)["hidden_size"], sigma)
    return folder
