"""`enforce: cgroup` with real containers, hooks and cgroups. Only the NVIDIA driver's accounting is simulated."""

import json
import sys
from types import SimpleNamespace

import pytest

from dra_gpu.sim import control
from dra_gpu.sim.cluster.driver import example
from dra_gpu.sim.cluster.images import BUSYBOX
from tests.cluster.manifests import (
    IDLE,
    SHARE,
    claim,
    claim_pod,
    container,
    legacy_pod,
    pod,
    request,
    with_host_folder,
)
from tests.cluster.partitions import ATTRIBUTES
from tests.memory_limits import create_limitable
from tests.releases import ROOT
from tests.waiting import wait_for

CONFIG = {
    "gpus": [
        {"select": f"{ATTRIBUTES}.minor == 0", "shares": 8, "enforce": "cgroup", "apis": ["dra"]},
        {"enforce": "cgroup"},
    ],
    "sharing": {"timeSlicing": {"resources": [{"name": "nvidia.com/gpu", "replicas": 4, "devices": [1]}]}},
}
ONE_GPU = [{"matchAttribute": "gpu.nvidia.com/parentUUID"}]
# Its first instruction prints the simulated driver's state.
WITNESS = f"cat /host/simulator/gpus/*/state.json; echo; {IDLE}"
# What a pod would set to get more from NVIDIA's own hook.
WISHES = [{"name": f"NVIDIA_GPU_MEMORY_{name}", "value": "20000"} for name in ("REQUEST", "LIMIT")]


@pytest.fixture
def l4s(tmp_path):
    folder = create_limitable(tmp_path / "gpus", "l4:2")
    model = control.observe.open_gpu(folder, 0)[1].model
    return SimpleNamespace(folder=folder, usable=model.memory_mib - model.reserved_under(615))


def sim(cluster, *arguments, check=True):
    """On the node, whose cgroup and PID namespaces are dra-gpu's."""
    return cluster.run(sys.executable, "-P", "-m", "dra_gpu", "sim", *map(str, arguments), check=check)


def all_limits(cluster, folder):
    """MiB by container ID."""
    gpus = json.loads(sim(cluster, "show", folder).stdout)["gpus"]
    return {cgroup.rpartition("/")[2]: mib for gpu in gpus for cgroup, mib in gpu["memoryLimitsMiB"].items()}


def id_of(namespace, name, which="main"):
    (status,) = (each for each in namespace.pod(name)["status"]["containerStatuses"] if each["name"] == which)
    return status["containerID"].rpartition("/")[2]


def limit_at_first_instruction(namespace, name, which="main"):
    printed = wait_for(lambda: (log := namespace.logs(name, which)).endswith("\n") and log, f"the output of {name}")
    states = json.loads(f"[{printed.replace('}{', '},{')}]")
    own = id_of(namespace, name, which)
    return [each["hard"] >> 20 for state in states for each in state["limits"] if each["cgroup"].endswith(f"/{own}")]


def start_error(namespace, name):
    (status,) = namespace.wait_ended(name)["status"]["containerStatuses"]
    return status["state"]["terminated"]["message"]


def test_each_container_has_its_limit_before_its_first_instruction(start_driver, cluster, namespace, node, l4s):
    driver, share = start_driver(l4s.folder, CONFIG), l4s.usable // 8
    node.wait_allocatable(4)
    shares = wait_for(lambda: [each for name, each in node.offered().items() if "share" in name])
    said = {(each["attributes"]["enforcement"]["string"], each["capacity"]["memory"]["value"]) for each in shares}
    assert said == {("cgroup", f"{share}Mi")}

    def witness(of_pod):
        return with_host_folder(of_pod, l4s.folder)

    control.slow(l4s.folder, 0.3, call="nvmlDeviceSetMemoryLimits_v1")  # a container that did not wait would be first
    both = container("main", WITNESS, claims=["common"], env=WISHES)
    part = container("part", WITNESS, claims=[{"name": "common", "request": "one"}])
    namespace.create(
        claim("common", request("one", SHARE), request("two", SHARE, count=2), constraints=ONE_GPU),
        witness(pod("first", both, part, container("none", WITNESS), claims=["common"])),
        witness(legacy_pod("legacy", 2, script=WITNESS, restartPolicy="Always")),
    )
    namespace.wait_running("first")
    namespace.run(witness(pod("second", claims=["common"], script=WITNESS)))  # kubelet does not prepare it again
    namespace.wait_running("legacy")
    control.clear_faults(l4s.folder)
    wanted = {("first", "main"): 3 * share, ("first", "part"): share, ("second", "main"): 3 * share}
    wanted["legacy", "main"] = l4s.usable // 2
    assert {each: limit_at_first_instruction(namespace, *each) for each in wanted} == {
        k: [v] for k, v in wanted.items()
    }
    assert all_limits(cluster, l4s.folder) == {id_of(namespace, *each): mib for each, mib in wanted.items()}

    script = f"grep -l {id_of(namespace, 'first', 'part')}$ /proc/[0-9]*/cgroup | head -1 | cut -d/ -f3"
    pid = cluster.run("sh", "-c", script).stdout.strip()
    assert "OUT_OF_MEMORY" in sim(cluster, "process", l4s.folder, 0, pid, "--memory", share + 1, check=False).stderr
    sim(cluster, "process", l4s.folder, 0, pid, "--memory", share)
    control.remove_processes(l4s.folder, 0)

    # A container that restarts while dra-gpu is down waits for it.
    driver.kill()
    old = id_of(namespace, "legacy")
    namespace.exec("legacy", "kill", "1", check=False)
    wait_for(lambda: list(node.state_folder.glob("limits/requests/*.request")), "the hook to wait")
    driver.start()
    wait_for(lambda: id_of(namespace, "legacy") != old and namespace.wait_running("legacy"), "the new container")
    assert limit_at_first_instruction(namespace, "legacy") == [l4s.usable // 2]

    # Kubelet has no call left to fail, so only the hook stands between this pod and the GPU.
    control.fail(l4s.folder, "NO_PERMISSION", call="nvmlDeviceSetMemoryLimits_v1")
    namespace.create(pod("refused", claims=["common"], script="echo ran"))
    assert "dra-gpu cannot limit" in (error := start_error(namespace, "refused")) and "NO_PERMISSION" in error
    assert "ran" not in namespace.logs("refused")
    control.clear_faults(l4s.folder)

    namespace.empty()
    wait_for(lambda: not list(node.state_folder.glob("limits/containers/*")), "the containers to be forgotten")
    assert all_limits(cluster, l4s.folder) == {}
    assert [path.name for path in node.state_folder.glob("limits/requests/*")] == ["bell"]


def test_10gi_from_shares_that_add_up_with_mps_for_compute(start_driver, cluster, namespace, node, tmp_path):
    folder = create_limitable(tmp_path / "gpus", "l40s:2")
    driver = start_driver(folder, {"gpus": [{"shares": 8, "enforce": ["cgroup", "mps"]}]})
    with driver.mps_pod():
        shares = wait_for(lambda: [each for name, each in node.offered().items() if "share" in name])
        assert {each["attributes"]["enforcement"]["string"] for each in shares} == {"cgroup+mps"}
        share = int(shares[0]["capacity"]["memory"]["value"].removesuffix("Mi"))
        namespace.run(*example("10gi-from-shares.yaml", BUSYBOX))
        assert list(all_limits(cluster, folder).values()) == [2 * share] and 2 * share >= 10 << 10
        limits = namespace.sh("ten-gi", "echo $CUDA_MPS_ACTIVE_THREAD_PERCENTAGE $CUDA_MPS_PINNED_DEVICE_MEM_LIMIT")
        threads, memory = limits.split()
        assert threads == "25" and int(memory[2:-1]) >= 2 * share
        namespace.empty()
        wait_for(lambda: not node.ledger_entries(), "the claim's release")


@pytest.mark.long
def test_exactly_10gi_or_at_least_that_on_an_older_cluster(start_driver, cluster, namespace, tmp_path):
    by_memory = cluster.options.minor >= 35 and cluster.options.has_gate("DRAConsumableCapacity")
    folder = create_limitable(tmp_path / "gpus", "l40s:1")
    start_driver(folder, {"gpus": [{"shares": "memory" if by_memory else 4, "enforce": "cgroup"}]})
    namespace.run(*example("10gi-by-memory.yaml", BUSYBOX))
    (mib,) = all_limits(cluster, folder).values()
    assert mib == 10 << 10 if by_memory else 10 << 10 < mib < 12 << 10


@pytest.mark.long
def test_the_check_for_a_real_gpu_passes_on_a_simulated_one(cluster, l4s, tmp_path):
    variables = (f"DRA_GPU_SIMULATE={l4s.folder}", "DRA_GPU_ALLOW_CHANGES=1")
    command = (sys.executable, "-m", "pytest", "-v", f"--basetemp={tmp_path}/inner", "-p", "no:cacheprovider")
    result = cluster.run("env", f"--chdir={ROOT}", *variables, *command, "tests/gpu/test_memory_limit.py", check=False)
    assert "test_an_allocation_past_the_limit_fails PASSED" in result.stdout, result.stdout


@pytest.mark.long
def test_the_first_release_holds_a_limited_share_but_never_serves_it(start_driver, released, namespace, node, l4s):
    new = start_driver(l4s.folder, CONFIG)
    node.wait_allocatable(4)
    namespace.create(claim("share", request("one", SHARE)), legacy_pod("legacy"))
    running = [namespace.run(pod("claim", claims=["share"])), namespace.wait_running("legacy")]
    specs = {path: path.read_text() for path in node.cdi_specs()}
    assert len(specs) == 2 and all("createRuntime" in text for text in specs.values())
    new.stop()

    rolled_back = CONFIG | {"gpus": [{"select": f"{ATTRIBUTES}.minor == 0", "shares": 8, "apis": ["dra"]}]}
    old = start_driver(l4s.folder, rolled_back, program=(released.python, "-P", "-m", "dra_gpu"))
    namespace.run(claim_pod("neighbour", request("one", SHARE)))
    assert {path: path.read_text() for path in specs} == specs
    old.stop()
    for path in specs:  # as a reboot does
        path.unlink()
    old.start()
    namespace.create(pod("late", claims=["share"], script=WITNESS))
    namespace.wait_event("late", "unresolvable CDI devices")
    assert not any(path.exists() for path in specs) and len(node.ledger_entries()) == 3
    assert not list(node.state_folder.glob("ledger/*.damaged-*"))
    namespace.delete("late")
    old.stop()

    new.start()
    namespace.run(with_host_folder(pod("later", claims=["share"], script=WITNESS), l4s.folder))
    assert limit_at_first_instruction(namespace, "later") == [l4s.usable // 8]
    for each in running:
        assert namespace.pod(each)["status"]["containerStatuses"] == each["status"]["containerStatuses"]
