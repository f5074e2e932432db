"""Runs the example on standard input on a Ray of this machine, kills one of its workers, and saves its `rows`."""

# ruff: noqa: E402
import json
import os
import secrets
import signal
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

# Other settings of these families could name a cluster, or a place to send events to.
for name in [name for name in os.environ if name.startswith(("RAY_", "OTEL_", "TPU_"))]:
    del os.environ[name]
# Ray reads these as it is imported. The second keeps it to the loopback address, on Linux too.
os.environ |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
os.environ["RAY_AUTH_TOKEN"] = secrets.token_hex()  # Or Ray would leave one in the home folder.

import ray
from ray._private.node import Node

from pyweb.bulk.ray import Predictor


class Mortal(Predictor):
    def __init__(self, **keywords):
        super().__init__(**keywords)
        Path(f"worker-{os.getpid()}").touch()

    def __call__(self, batch):
        answered = super().__call__(batch)
        with suppress(FileExistsError):  # Only the first batch to be answered kills its worker.
            Path("killed").touch(exist_ok=False)
            os.kill(os.getpid(), signal.SIGKILL)
        return answered


# Ray's sockets need a short path.
with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
    # Even with no dashboard and no usage statistics, the dashboard's process would ask the clouds' metadata addresses.
    with patch.object(Node, "start_api_server"):
        ray.init(
            "local",
            num_cpus=3,
            num_gpus=0,
            resources={"TPU": 0},  # If Ray found one, it would ask Google's metadata address about it.
            object_store_memory=80 << 20,
            include_dashboard=False,
            _temp_dir=folder,
        )
    try:
        with patch("pyweb.bulk.ray.Predictor", Mortal):
            exec(sys.stdin.read(), example := {})
        Path("rows.json").write_text(json.dumps(example["rows"]))
    finally:
        ray.shutdown()
