"""`enforce: cgroup` from the chart, with the kernel's own misc controller and systemd's names for cgroups."""

import json

import pytest

from tests.cluster.chart import is_ready
from tests.cluster.manifests import IDLE, SHARE, claim_pod, request, with_host_folder
from tests.cluster.node import SIMULATION_FOLDER, STATE_FOLDER
from tests.memory_limits import NEW_DRIVER
from tests.vm.guest import PATIENCE_SECONDS
from tests.vm.test_cgroup_v2 import scope_of

pytestmark = pytest.mark.timeout(3600)

PREPARE = f"""
from pathlib import Path
from dra_gpu.sim import control
control.upgrade_driver(Path("{SIMULATION_FOLDER}"), "{NEW_DRIVER}")
control.set_persistence(Path("{SIMULATION_FOLDER}"), True)
"""


def test_a_container_has_its_limit_on_its_own_cgroup_before_it_starts(guest, chart, namespace):
    def in_dra_gpu(*command, check=True):
        pod = chart.pods()[-1]["metadata"]["name"]
        words = ("exec", "--namespace=dra-gpu", pod, "--", *command)
        return chart.cluster.run("kubectl", *words, check=check, timeout=PATIENCE_SECONDS)

    def limited_shares():
        devices = (device for each in chart.api.items("resourceslices") for device in each["spec"]["devices"] or ())
        return [each for each in devices if each["attributes"].get("enforcement") == {"string": "cgroup"}]

    in_dra_gpu("python3", "-c", PREPARE)
    rule = {"select": "device.attributes['gpu.nvidia.com'].minor == 0", "shares": 8, "enforce": "cgroup"}
    chart.upgrade({"config": {"map": {"default": {"gpus": [rule]}}}}, wait=False)
    guest.wait_for(lambda: limited_shares() and list(map(is_ready, chart.pods())) == [True], "the limited shares")
    share = int(limited_shares()[0]["capacity"]["memory"]["value"].removesuffix("Mi"))

    script = f"cat /host/simulator/gpus/*/state.json; echo; {IDLE}"
    template, pod = claim_pod("limited", request("shares", SHARE, count=3), script=script)
    scope = scope_of(namespace.run(template, with_host_folder(pod, SIMULATION_FOLDER)))
    guest.wait_for(lambda: namespace.logs("limited").endswith("\n"), "the container's output")
    states = json.loads(f"[{namespace.logs('limited').replace('}{', '},{')}]")
    (limit,) = (each for state in states for each in state["limits"])
    assert limit["cgroup"].startswith("/kubepods.slice/") and limit["cgroup"].endswith(f"/{scope}")
    assert limit["hard"] == 3 * share << 20

    guest.run("systemctl", "daemon-reload")
    cgroup = f"/sys/fs/cgroup{limit['cgroup']}"
    assert "misc" in guest.sh(f"cat {cgroup}/cgroup.controllers").split()
    pid = guest.sh(f"head -1 {cgroup}/cgroup.procs").strip()
    refused = in_dra_gpu(
        "dra-gpu", "sim", "process", SIMULATION_FOLDER, "0", pid, f"--memory={3 * share + 1}", check=False
    )
    assert "OUT_OF_MEMORY" in refused.stderr

    namespace.delete("limited")
    guest.wait_for(lambda: not guest.sh(f"ls {STATE_FOLDER}/limits/containers").strip(), "the limit to be forgotten")
    assert not guest.sh(f"ls -d {cgroup} /sys/fs/cgroup/dra-gpu-probe-* 2>/dev/null || true").strip()
