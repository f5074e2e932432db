"""Files for the tests of sites."""

import hashlib
import json
import subprocess
import zipfile

import numpy as np
from safetensors.numpy import load_file, save_file

from tests.support import altered


def overflowing(folder):
    """A checkpoint whose logits are not finite."""
    weights = load_file(altered("llama", folder) / "model.safetensors")
    weights["model.norm.weight"] = np.full_like(weights["model.norm.weight"], 3e38, np.float32)
    save_file(weights, folder / "model.safetensors")
    return folder


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def certificate(folder):
    """The paths of a self-signed certificate for 127.0.0.1, and of its key."""
    cert, key = str(folder / "cert.pem"), str(folder / "key.pem")
    subject = ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"]
    make = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-out", cert, "-keyout", key, *subject]
    subprocess.run(make, check=True, capture_output=True)
    return cert, key


WASM = "cp314-cp314-pyemscripten_2026_0_wasm32"


def wheel(folder, release, *requires, tag="py3-none-any", files=None, extras=()):
    """Writes the wheel of a release such as `name-1.0`. By default it holds one module, of its own name."""
    name, version = release.split("-")
    metadata = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    metadata += [*(f"Requires-Dist: {each}" for each in requires), *(f"Provides-Extra: {each}" for each in extras)]
    info = {f"{release}.dist-info/METADATA": "\n".join(metadata), f"{release}.dist-info/WHEEL": "Wheel-Version: 1.0"}
    return archive(folder / f"{release}-{tag}.whl", (files or {f"{name}.py": "pass"}) | info)


def archive(path, files):
    path.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path, "w") as zipped:
        for name, content in files.items():
            zipped.writestr(name, content)
    return path


def write_lock(mirror, depends, abi="2026_0"):
    """Writes the pyodide-lock.json of the wheels and zips in `mirror`. `depends` has what each needs, by its name."""
    packages = {}
    for path in mirror.glob("*-*.[wz][hi][lp]"):
        name, version = path.stem.split("-")[:2]
        packages[name] = {
            "name": name,
            "version": version,
            "file_name": path.name,
            "install_dir": "site" if path.suffix == ".whl" else "dynlib",
            "sha256": hashlib.sha256(path.read_bytes()).hexdigest(),
            "depends": depends.get(name, []),
        }
    write(mirror, {"pyodide-lock.json": json.dumps({"info": {"abi_version": abi}, "packages": packages})})
