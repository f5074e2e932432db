import asyncio
import platform
from contextlib import closing
from typing import Any

import pyweb
from pyweb import host
from pyweb.cli import options
from pyweb.cli.terminal import print_json, printable
from pyweb.engine import device_check
from pyweb.host.native.files import cache_root


def doctor(as_json: options.JsonOption = False) -> None:
    """Time the GPU, show the kernels chosen for it, and check them against NumPy."""
    report = asyncio.run(_diagnose())
    if as_json:
        print_json(report)
    else:
        for name, value in report.items():
            print(printable(f"{name.replace('_', ' ')}:{_as_text(value)}"))
    if not report.get("agrees_with_numpy", True):
        other = "go on with the portable kernels" if report.get("portable_kernels_agree") else "use --device cpu"
        raise pyweb.DeviceError(f"the GPU's results differ from NumPy's; update its driver, or {other}")


def _as_text(value: object) -> str:
    """A dict or a list gets an indented line for each item."""
    if isinstance(value, dict):
        value = [f"{key}: {each}" for key, each in value.items()]
    if not isinstance(value, list):
        return f" {value}"
    return "".join(f"\n  {line}" for line in value) or " none"


async def _diagnose() -> dict[str, Any]:
    from pyweb.host.native.adapters import list_adapters

    report: dict[str, Any] = {
        "pyweb": pyweb.__version__,
        "python": f"{platform.python_version()} on {platform.platform()}",
        "cache": str(cache_root()),
        "adapters": list_adapters(),
    }
    try:
        gpu = await host.open_device("gpu")
    except pyweb.DeviceError as error:
        return report | {"auto_device": "cpu", "problem": str(error)}
    with closing(gpu):
        report["auto_device"] = "gpu" if gpu.capabilities.kind == "hardware" else "cpu"
        return report | await device_check.report(gpu)
