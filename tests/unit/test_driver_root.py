"""The driver root that the GPU Operator's file `driver-ready` names."""

from pathlib import Path

import pytest

from dra_gpu.cli.machine_options import choose_machine
from dra_gpu.core.errors import InputError
from dra_gpu.node.driver_root import current_driver_root, relink_persistenced

CONTAINER = "/run/nvidia/driver"


def ready(root):
    return f"IS_HOST_DRIVER=false\nNVIDIA_DRIVER_ROOT={root}\nDRIVER_ROOT_CTR_PATH=/driver-root\n"


@pytest.fixture(autouse=True)
def no_variables(monkeypatch):
    for name in "DRIVER_ROOT_CTR_PATH", "CONTAINER_DRIVER_ROOT", "NVIDIA_DRIVER_ROOT", "HOST_DRIVER_ROOT":
        monkeypatch.delenv(name, raising=False)


def install(host, file, *roots):
    if file is not None:
        (host / "run/nvidia/validations").mkdir(parents=True)
        (host / "run/nvidia/validations/driver-ready").write_text(file)
    for root in roots:
        (folder := host / root.lstrip("/") / "usr/lib64").mkdir(parents=True)
        (folder / "libnvidia-ml.so.1").write_text("library")


def as_in_the_chart(host, root="/"):
    return choose_machine(host / root.lstrip("/"), Path(root), host, None)


@pytest.mark.parametrize(
    ("file", "drivers", "configured", "expected"),
    [
        (ready(CONTAINER), [CONTAINER], "/", CONTAINER),
        (ready("/opt/nvidia"), ["/opt/nvidia", CONTAINER], "/", "/opt/nvidia"),
        ("", [CONTAINER], "/", CONTAINER),  # before release 24.6
        (ready("/"), ["/"], "/", "/"),
        (ready(CONTAINER), ["/", CONTAINER], "/", "/"),
        (ready(CONTAINER), [CONTAINER], "/elsewhere", "/elsewhere"),
        (ready(CONTAINER), [], "/", "/"),
        (ready("run/nvidia/driver"), [CONTAINER], "/", "/"),
        (None, [CONTAINER], "/", "/"),
    ],
)
def test_the_operators_root_stands_in_only_for_a_host_without_a_driver(tmp_path, file, drivers, configured, expected):
    install(tmp_path, file, *drivers)
    machine = as_in_the_chart(tmp_path, configured)
    assert (machine.host_driver_root, machine.driver_root) == (Path(expected), tmp_path / expected.lstrip("/"))
    assert machine.nvml_command[-1] == str(current_driver_root(machine)) == str(machine.driver_root)


def test_doctor_and_inspect_need_no_flag_once_the_operator_is_ready(tmp_path):
    with pytest.raises(InputError, match="no driver root given"):
        choose_machine(None, None, tmp_path, None)
    install(tmp_path, ready(CONTAINER), CONTAINER)
    assert choose_machine(None, None, tmp_path, None).host_driver_root == Path(CONTAINER)


def test_a_process_that_started_before_the_operator_was_ready_finds_the_root_later(tmp_path):
    early, fixed = as_in_the_chart(tmp_path), as_in_the_chart(tmp_path, "/opt/mine")
    install(tmp_path, ready(CONTAINER), CONTAINER)
    assert current_driver_root(early) == tmp_path / "run/nvidia/driver"
    assert current_driver_root(fixed) == tmp_path / "opt/mine"

    (link := tmp_path / "link").symlink_to(tmp_path / "run/nvidia-persistenced")
    relink_persistenced(as_in_the_chart(tmp_path), link)
    assert link.readlink() == tmp_path / "run/nvidia/driver/run/nvidia-persistenced"
