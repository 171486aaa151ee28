"""Automatic resets and the Node's conditions, from the image and under the chart's admission policies."""

from dra_gpu.core.kube.conditions import REBOOT
from dra_gpu.sim import control
from dra_gpu.sim.cluster.debian import debian_packages
from dra_gpu.sim.store import Store
from tests.cluster.manifests import claim_pod, legacy_pod
from tests.cluster.test_health import wait_offered
from tests.cluster.test_injection import NVML_LOADED
from tests.cluster.test_maintenance import containers, gpu, wait_containers
from tests.waiting import wait_for

pytest_plugins = ["tests.cluster.chart"]
REAL_NVIDIA_SMI = """
import pathlib, sys
from dra_gpu.node.cdi.programs import run_nvidia_smi
for words in "--gpu-reset -i GPU-0", "--help":
    print(repr(run_nvidia_smi(pathlib.Path(sys.argv[1]), *words.split())))
"""


def test_xid_119_ends_with_eight_gpus_and_nobodys_help(install_chart, cluster, node, namespace):
    config = {"health": {"autoReset": True, "recoverySeconds": 0}}
    chart = install_chart("h100:8", config, {"evictFromFailedGpus": True})
    control.set_persistence(gpus := chart.gpus, True)
    wait_offered(node, *range(8))
    namespace.run(legacy_pod("neighbour"))
    wait_for(lambda: len(node.offered()) == 7, "the legacy pod's GPU to leave the slices")
    namespace.create(claim_pod("victim"))
    before, (minor,) = wait_containers(namespace, 2), namespace.gpus_in("victim")
    control.add_process(gpus, *namespace.gpus_in("neighbour"), 4242)

    control.xid(gpus, minor, 119)
    node.wait_event("GPUResetDone", f"gpu-{minor}")
    node.wait_event("GPURecovered", f"gpu-{minor}")
    node.wait_allocatable(8)
    wait_for(lambda: f"gpu-{minor}" in node.offered(), "the GPU to be in the slices again")
    assert containers(namespace) == {"neighbour": before["neighbour"]} and not node.conditions()
    assert all(board.persistence for board in Store(gpus).node().boards)

    # A reset that fails asks for a reboot, and one that then succeeds takes that back.
    control.set_reset(gpus, "fails")
    assert "did not complete reset" in gpu(cluster, "reset", node.name, f"gpu-{minor}", status=1)
    condition = wait_for(lambda: node.conditions().get(REBOOT), "the condition")
    assert condition["status"] == "True" and f"gpu-{minor}" in condition["message"]
    node.wait_allocatable(7)
    control.set_reset(gpus, "works")
    gpu(cluster, "reset", node.name, f"gpu-{minor}")
    wait_for(lambda: node.conditions()[REBOOT]["status"] == "False", "the condition to clear")

    # NVIDIA's own program runs in the pod, and gets as far as the kernel module, which this machine lacks.
    root = debian_packages("libcuda1", "libnvidia-ml1", "nvidia-smi", "nvidia-cuda-mps", components=["non-free"])
    command = ("setpriv", "--bounding-set=-mknod", "python3", "-c", REAL_NVIDIA_SMI, f"/host-root{root}")
    answer, usage = chart.exec(*command).stdout.splitlines()
    assert any(text in answer for text in NVML_LOADED) and "--gpu-reset" in usage and "-pm," in usage, (answer, usage)
