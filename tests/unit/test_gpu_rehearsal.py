"""tests/gpu on simulated GPUs, so that they still work when somebody has a real one."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from dra_gpu.sim import control
from dra_gpu.sim.create import create

FOLDERS = "CDI_ROOT POD_RESOURCES_SOCKET DEVICE_PLUGIN_DIRECTORY KUBELET_PLUGINS_DIRECTORY_PATH"
FOLDERS += " KUBELET_REGISTRAR_DIRECTORY_PATH"


@pytest.mark.long
def test_they_pass_and_put_back_what_they_were_allowed_to_change(tmp_path):
    create(gpus := tmp_path / "gpus", "h100:2")
    control.mig(gpus, 1, ["3g.40gb"])
    before = control.show(gpus)
    environment = os.environ | {name: str(tmp_path / name) for name in FOLDERS.split()}
    environment |= {"DRA_GPU_SIMULATE": str(gpus), "DRA_GPU_ALLOW_CHANGES": "1"}
    command = [sys.executable, "-m", "pytest", "-v", f"--basetemp={tmp_path}/inner", "-p", "no:cacheprovider"]
    result = subprocess.run(
        [*command, "tests/gpu"], cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout
    assert "test_partitions_come_and_go_beside_another_client PASSED" in result.stdout
    assert control.show(gpus) == before
