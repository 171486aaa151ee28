"""dra-gpu's image, built from the repository's Dockerfile and cached by what goes into it."""

import ast
import fcntl
import hashlib
import os
import shutil
import ssl
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from dra_gpu.sim.cluster import images
from dra_gpu.sim.cluster.cache import cache_root, cached, digest, report

ROOT = Path(__file__).parents[2]
REPOSITORY = "localhost/dra-gpu"
NETWORK_SETTINGS = {"index-url", "proxy", "timeout", "default-timeout", "trusted-host"}
# Longer than any test run, which may still import an image after the source has moved on.
KEEP_SECONDS = 3600
# By default Debian 13's buildah raises these, which root may not do in a container.
LIMITS = ("--ulimit=nofile=1024:1024", "--ulimit=nproc=1024:1024")


@dataclass(frozen=True)
class Image:
    tag: str
    archive: Path


def driver_image():
    files = _context()
    base = images.debian_base()
    tag = digest(base.parent.name, *(f"{name} {hashlib.sha256(data).hexdigest()}" for name, data in files.items()))
    folder = cached(f"driver-image-{tag}", lambda folder: _build(files, base, tag, folder / "image.tar"))
    folder.touch()
    return Image(tag, folder / "image.tar")


def _context():
    """Read once, so that an edit during the build cannot end up under the wrong tag."""
    allowed = [ROOT / line[1:] for line in (ROOT / ".dockerignore").read_text().split() if line.startswith("!")]
    paths = [ROOT / "Dockerfile", ROOT / ".dockerignore", *allowed, *(p for top in allowed for p in top.rglob("*"))]
    wanted = sorted(path for path in paths if path.is_file() and "__pycache__" not in path.parts)
    return {path.relative_to(ROOT): path.read_bytes() for path in wanted}


def _build(files, base, tag, archive):
    assert shutil.which("buildah"), "the chart's tests build the image with buildah. Install it."
    store = cache_root() / "buildah"
    store.mkdir(exist_ok=True)
    with (store / "lock").open("w") as lock, tempfile.TemporaryDirectory() as scratch:
        fcntl.flock(lock, fcntl.LOCK_EX)
        report("Building dra-gpu's image")
        _forget_old_images(store)
        context = Path(scratch, "context")
        for name, data in files.items():
            (context / name).parent.mkdir(parents=True, exist_ok=True)
            (context / name).write_bytes(data)
        base_name = f"localhost/base-{base.parent.name}"
        if base_name not in _buildah(store, "images", "--format={{.Name}}").split():
            container = _buildah(store, "from", "scratch").strip()
            _buildah(store, "add", container, base, "/")
            _buildah(store, "commit", "--rm", container, base_name)
        name = f"{REPOSITORY}:{tag}"
        _buildah(
            *(store, "build", "--isolation=chroot", "--pull-never", "--layers", f"--tag={name}"),
            *(f"--build-arg=BASE_IMAGE={base_name}", *_network_volumes(store), *LIMITS, context),
        )
        _buildah(store, "push", name, f"docker-archive:{archive}:{name}")


def _network_volumes(store):
    """Let pip in the build reach its index as pip on this machine does, without leaving that in the image."""
    listed = subprocess.run([sys.executable, "-m", "pip", "config", "list"], capture_output=True, text=True).stdout
    pairs = (line.split("=", 1) for line in listed.splitlines())
    settings = {key.rpartition(".")[2]: ast.literal_eval(value) for key, value in pairs}
    lines = [f"{key} = {value}" for key, value in settings.items() if key in NETWORK_SETTINGS]
    volumes = [f"--volume={store}/pip.conf:/etc/pip.conf:ro"]
    if bundle := settings.get("cert") or ssl.get_default_verify_paths().cafile:
        lines.append("cert = /etc/pip.crt")
        volumes.append(f"--volume={bundle}:/etc/pip.crt:ro")
    (store / "pip.conf").write_text("\n".join(["[global]", *lines, ""]))
    return volumes


def _forget_old_images(store):
    for folder in cache_root().glob("driver-image-*"):
        if folder.stat().st_mtime < time.time() - KEEP_SECONDS:
            shutil.rmtree(folder)


def _buildah(store, *arguments):
    storage = [f"--root={store}/root", f"--runroot={store}/run", "--storage-driver=overlay"]
    # A mount namespace of its own keeps buildah's mounts out of clusters that start meanwhile.
    command = ["unshare", "--mount", "buildah", *storage, *map(os.fspath, arguments)]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, f"buildah {arguments[0]} failed:\n{result.stdout}{result.stderr}"
    return result.stdout
