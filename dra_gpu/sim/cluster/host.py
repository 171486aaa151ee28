"""What the cluster needs from the machine that it runs on."""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from dra_gpu.core.errors import TemporaryError

PACKAGE_OF = {
    "apt-get": "apt",
    "ip": "iproute2",
    "mount": "mount",
    "nsenter": "util-linux",
    "openssl": "openssl",
    "unshare": "util-linux",
}
SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


class ClusterError(TemporaryError):
    """The throw-away cluster, or something that it is made from, failed."""


def why_no_cluster() -> str | None:
    """What keeps this process from running a cluster, if anything does."""
    if sys.platform != "linux":
        return "the throw-away cluster needs Linux"
    if os.geteuid() != 0:
        return "the throw-away cluster needs root"
    missing = sorted({package for name, package in PACKAGE_OF.items() if not shutil.which(name, path=SYSTEM_PATH)})
    if missing:
        return f"the throw-away cluster needs these Debian packages: {' '.join(missing)}"
    if subprocess.run(["unshare", "--net", "--mount", "--cgroup", "true"], capture_output=True).returncode:
        return "the throw-away cluster needs to create namespaces; in a container, that takes --privileged"
    return None


def call(*command: str | Path, cwd: Path | None = None) -> str:
    """Run a program of the machine's and return what it printed."""
    words = [str(word) for word in command]
    environment = os.environ | {"PATH": f"{os.environ.get('PATH', '')}:{SYSTEM_PATH}"}
    try:
        result = subprocess.run(
            words, cwd=cwd, env=environment, stdin=subprocess.DEVNULL, capture_output=True, text=True
        )
    except FileNotFoundError as error:
        raise ClusterError(f"{words[0]} is not installed. `make setup` installs what the cluster needs.") from error
    if result.returncode:
        raise ClusterError(f"`{shlex.join(words)}` failed with status {result.returncode}:\n{result.stderr[-4000:]}")
    return result.stdout
