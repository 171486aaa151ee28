"""The injector remembers its answers, and the next prepare must still see each change."""

import socket
from pathlib import Path

import pytest

from dra_gpu.core.edits import WRITABLE
from dra_gpu.core.errors import TemporaryError
from dra_gpu.core.gpu import Inventory
from dra_gpu.node.injection import Injector, injector
from tests.unit.driver_roots import INVENTORY, MULTIARCH, Node, V, sources


@pytest.fixture
def node(tmp_path):
    return Node(tmp_path)


@pytest.fixture(autouse=True)
def quick_settling(monkeypatch):
    monkeypatch.setattr(injector, "SETTLING_NANOSECONDS", 50_000_000)


def test_the_search_is_repeated_only_after_a_change(node, monkeypatch):
    searches, search = [], injector.find_driver_files
    monkeypatch.setattr(injector, "find_driver_files", lambda *given: searches.append(given) or search(*given))
    node.driver().age()
    ours = Injector(node.machine)
    assert ours.common(INVENTORY) == ours.common(INVENTORY)
    assert len(searches) == 1

    node.library("/usr/lib64", "libnvcuvid", "so.1")
    assert "/usr/lib64/libnvcuvid.so.1" in sources(ours.common(INVENTORY))

    node.age()
    ours.common(INVENTORY)
    node.root.rename(node.root.with_name("old"))
    node.driver(MULTIARCH).age()
    assert sources(ours.common(INVENTORY))["/usr/lib64/libcuda.so.1"] == f"/driver{MULTIARCH}/libcuda.so.{V}"
    with pytest.raises(TemporaryError):
        ours.common(Inventory("580.1.2", None, ()))


def test_sockets_come_and_go(node, monkeypatch):
    node.driver().put("/run/nvidia-persistenced/pid")
    node.age()
    ours, path = Injector(node.machine), "/var/run/nvidia-persistenced/socket"
    assert path not in sources(ours.common(INVENTORY))
    monkeypatch.chdir(node.root / "run/nvidia-persistenced")
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind("socket")
    mount = ours.common(INVENTORY).mounts[-1]
    assert (mount.host_path, mount.container_path) == ("/driver/run/nvidia-persistenced/socket", path)
    assert mount.options == WRITABLE
    Path("socket").unlink()
    assert path not in sources(ours.common(INVENTORY))
