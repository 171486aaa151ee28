"""Every file in examples/resourceclaims/, on the installed chart. All but one get busybox for their image."""

import json
import re

import pytest

from dra_gpu.sim import control
from dra_gpu.sim.cluster.driver import example
from dra_gpu.sim.cluster.images import BUSYBOX
from tests.cluster.image import ROOT
from tests.cluster.node import Node
from tests.waiting import wait_for

pytest_plugins = ["tests.cluster.chart"]
pytestmark = pytest.mark.cluster(containerd=2)

# Each group fits on 8 H100s at once.
SINGLE = ("one-gpu", "cel-selector", "prioritized-list", "shared-claim", "admin-access", "legacy-pod")
CONNECTED = ("four-neighbours", "nvlink")
SHARING = ("share", "time-slicing", "mps")
PARTITIONS = ("mig-same-gpu", "mig-profile", "mig-minimum-memory")
CHECKS = ("cuda-check",)
SIZES = ("10gi-from-shares", "10gi-by-memory")  # test_memory_limits.py runs these


def run_examples(namespace, names):
    """Return what `nvidia-smi -L` printed, by pod, or by pod/container where a pod has several."""
    pods = []
    for name in names:
        for manifest in example(f"{name}.yaml", BUSYBOX):
            if manifest["kind"] == "Namespace":
                labels = {"labels": manifest["metadata"]["labels"]}
                namespace.api.patch("namespaces", namespace.name, {"metadata": labels})
            else:
                manifest["metadata"].pop("namespace", None)
                created = namespace.create(manifest)
                pods += [created] * (manifest["kind"] == "Pod")
    printed = {}
    for pod in map(namespace.wait_running, pods):
        name, containers = pod["metadata"]["name"], [each["name"] for each in pod["spec"]["containers"]]
        for container in containers:
            printed[name if len(containers) == 1 else f"{name}/{container}"] = output(namespace, name, container)
    return printed


def output(namespace, pod, container):
    """The examples sleep once nvidia-smi has ended."""
    wait_for(lambda: namespace.exec(pod, "pidof", "sleep", container=container, check=False).stdout, f"{pod} to sleep")
    return wait_for(lambda: namespace.logs(pod, container), f"the output of {pod}")


def gpus(printed):
    return re.findall(r"UUID: (GPU-[0-9a-f-]+)", printed)


def profiles(printed):
    return re.findall(r"MIG (\dg\.\d+gb)", printed)


def attribute(cluster, uuids, name):
    """The values that these GPUs publish."""
    published = [device["attributes"] for device in Node(cluster).devices().values()]
    return {next(iter(each[name].values())) for each in published if each["uuid"]["string"] in uuids}


@pytest.fixture(autouse=True)
def tainted_node(request):
    """As on most clouds."""
    if "cluster" in request.fixturenames:
        cluster = request.getfixturevalue("cluster")
        taint = {"key": "nvidia.com/gpu", "value": "present", "effect": "NoSchedule"}
        cluster.api.patch("nodes", cluster.node_name, {"spec": {"taints": [taint]}})


def test_every_example_is_run_here_and_listed_in_the_docs():
    files = sorted(path.name for path in (ROOT / "examples/resourceclaims").iterdir())
    assert files == sorted(f"{name}.yaml" for name in SINGLE + CONNECTED + SHARING + PARTITIONS + CHECKS + SIZES)
    page = (ROOT / "docs/requesting-gpus.md").read_text()
    assert sorted(re.findall(r"\(\.\./examples/resourceclaims/(.*?)\)", page)) == files


def test_whole_gpus(chart, cluster, namespace):
    seen = {name: gpus(printed) for name, printed in run_examples(namespace, CONNECTED).items()}
    assert {name: len(uuids) for name, uuids in seen.items()} == {"four-neighbours": 4, "nvlink": 2}
    assert len(attribute(cluster, seen["four-neighbours"], "resource.kubernetes.io/numaNode")) == 1
    assert len(attribute(cluster, seen["nvlink"], "nvlinkDomain")) == 1
    namespace.empty()

    # Claims first: created at the same moment, a legacy pod could race with one for a GPU.
    printed = run_examples(namespace, SINGLE[:-1])
    Node(cluster).wait_allocatable(3)
    seen = {name: gpus(text) for name, text in (printed | run_examples(namespace, SINGLE[-1:])).items()}
    assert len(seen.pop("admin-access")) == 8
    assert seen.pop("shared-claim-b") == seen["shared-claim-a"]
    counts = {"one-gpu": 1, "cel-selector": 1, "prioritized-list": 2, "shared-claim-a": 1, "legacy-pod": 1}
    assert {name: len(uuids) for name, uuids in seen.items()} == counts
    assert len({uuid for uuids in seen.values() for uuid in uuids}) == 6


@pytest.mark.long
def test_the_cuda_check(install_chart, namespace):
    chart = install_chart("h100:2")
    template, pod = example("cuda-check.yaml", chart.pod()["spec"]["containers"][0]["image"])
    namespace.create(template)

    def run(name):
        ended = namespace.wait_ended(namespace.create(pod | {"metadata": {"name": name}}))
        return ended["status"]["phase"], wait_for(lambda: namespace.logs(name), f"the output of {name}")

    # As it is shipped, it finds the simulator's libcuda, which has no code.
    phase, printed = run("unchanged")
    assert phase == "Failed" and "undefined symbol: cuInit. No kernel ran" in printed

    (container,) = pod["spec"]["containers"]
    pod["spec"]["volumes"] = [{"name": "gpus", "hostPath": {"path": str(chart.gpus)}}]
    container["volumeMounts"] = [{"name": "gpus", "mountPath": "/simulator", "readOnly": True}]
    container["env"] = [{"name": "DRA_GPU_SIMULATE", "value": "/simulator"}]
    phase, printed = run("sound")
    assert phase == "Succeeded", printed
    assert re.match(r"ok +cuda +GPU-.*all 32768 values are right.*no real kernel ran.*\n\n1 ok, ", printed)

    # In dra-gpu's own pod, beside the running daemon and a pod that holds the other GPU.
    (held,) = gpus(run_examples(namespace, ["one-gpu"])["one-gpu"])
    wait_for(lambda: len(Node(chart.cluster).ledger_entries()) == 1, "the ended pods' GPUs to be released")
    findings = json.loads(chart.exec("dra-gpu", "doctor", "--cuda", "-o", "json").stdout)["findings"]
    by_status = {each["status"]: each["message"] for each in findings if each["check"] == "cuda"}
    assert held in by_status["skipped"] and "held by the claim one-gpu" in by_status["skipped"]
    assert held not in by_status["ok"] and "confined to the CDI spec" in by_status["ok"]


@pytest.mark.long
def test_sharing(install_chart, namespace):
    config = {"gpus": [{"select": "device.attributes['gpu.nvidia.com'].productName.contains('L4')", "shares": 4}]}
    chart = install_chart("h100:2,l4:1", config, {"mps": {"enabled": True}})
    printed = run_examples(namespace, SHARING)
    assert "L4" in printed["share"]
    states = {gpu["uuid"]: gpu for gpu in control.show(chart.gpus)["gpus"]}
    [sliced], [under_mps] = gpus(printed["time-slicing/first"]), gpus(printed["mps/first"])
    assert (gpus(printed["time-slicing/second"]), gpus(printed["mps/second"])) == ([sliced], [under_mps])
    assert states[sliced]["timeSlice"] == 3  # Long, as nvidia-smi counts
    assert namespace.sh("mps", 'ls "$CUDA_MPS_PIPE_DIRECTORY"/control', "first")
    assert namespace.sh("mps", "stat -f -c %T /dev/shm", "first") == "tmpfs"

    namespace.empty()
    assert {(gpu["timeSlice"], gpu["computeMode"]) for gpu in control.show(chart.gpus)["gpus"]} == {(0, "DEFAULT")}


@pytest.mark.cluster(gates=["DRAPartitionableDevices"], containerd=1)
def test_partitions_on_demand(install_chart, namespace):
    install_chart(values={"mig": {"dynamic": True}})
    printed = run_examples(namespace, PARTITIONS[:1]) | run_examples(namespace, PARTITIONS[1:])
    assert (profiles(printed["mig-same-gpu"]), len(gpus(printed["mig-same-gpu"]))) == (["3g.40gb"] * 2, 1)
    assert profiles(printed["mig-profile"]) == ["1g.10gb"]
    assert profiles(printed["mig-minimum-memory"]) in (["1g.20gb"], ["2g.20gb"])
