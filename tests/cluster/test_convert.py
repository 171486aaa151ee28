"""Every file in examples/convert/, before and after `dra-gpu convert`, judged from inside its containers."""

import json
import re

import pytest
import yaml

from dra_gpu.sim import control
from dra_gpu.sim.cluster.images import BUSYBOX
from tests.cluster.image import ROOT
from tests.cluster.manifests import legacy_pod
from tests.converting import EXAMPLES, convert
from tests.waiting import wait_for

pytest_plugins = ["tests.cluster.chart"]
pytestmark = pytest.mark.cluster(containerd=2)

HAMI, VALUES = EXAMPLES / "hami.yaml", EXAMPLES / "gpu-operator-values.yaml"
RUN_AS_THEY_ARE = sorted(set(EXAMPLES.iterdir()) - {HAMI, VALUES})
REPLICAS = {"renameByDefault": True, "resources": [{"name": "nvidia.com/gpu", "replicas": 4, "devices": [5]}]}


def shares(model, count):
    return {"select": f"device.attributes['gpu.nvidia.com'].productName.contains('{model}')", "shares": count}


def apply(namespace, text, *flags):
    """On the server's side, which is the stricter."""
    text = text.replace("ubuntu:24.04", BUSYBOX)
    namespace.cluster.run(
        "kubectl", "apply", "--server-side", f"--namespace={namespace.name}", "-f-", *flags, stdin=text
    )


def apply_in_turn(namespace, workloads):
    """Each has one pod. In a burst, the scheduler of 1.34.3 can give one device to two claims."""
    for count, text in enumerate(workloads, 1):
        apply(namespace, text)
        wait_for(lambda count=count: len(namespace.items("pods", fieldSelector="spec.nodeName!=")) == count, "its pod")


def seen_inside(namespace):
    """What `nvidia-smi -L` printed, by workload and container."""
    seen = {}
    for pod in map(namespace.wait_running, namespace.items("pods")):
        name = pod["metadata"].get("generateName", "").partition("-")[0] or pod["metadata"]["name"]
        for container in pod["spec"].get("initContainers", ()):
            seen[name, container["name"]] = namespace.logs(pod, container["name"])
        for container in pod["spec"]["containers"]:
            seen[name, container["name"]] = namespace.sh(pod, "nvidia-smi -L || true", container["name"])
    return seen


def kinds(printed):
    return sorted(re.findall(r"MIG (\S+)", printed) or re.findall(r"GPU \d+: (.*) \(", printed))


def overlaps(seen):
    uuids = {key: set(re.findall(r"UUID: (\S+)\)", printed)) for key, printed in seen.items()}
    return {(one, other): len(uuids[one] & uuids[other]) for one in uuids for other in uuids if one[0] == other[0]}


def test_each_workload_gets_the_devices_that_its_original_got(make_gpus, start_driver, namespace, node):
    gpus = make_gpus("h100:5,l4:1")
    control.mig(gpus, 0, ["2g.20gb", "2g.20gb", "1g.10gb", "1g.10gb+me"])
    start_driver(
        gpus, {"flags": {"migStrategy": "mixed"}, "gpus": [shares("L4", 4)], "sharing": {"timeSlicing": REPLICAS}}
    )
    node.wait_allocatable(4)
    offered = set(node.offered())
    apply_in_turn(namespace, (path.read_text() for path in RUN_AS_THEY_ARE))
    before = seen_inside(namespace)
    h100 = "NVIDIA H100 80GB HBM3"
    assert {key: kinds(printed) for key, printed in before.items()} == {
        ("inference", "server"): [h100],
        ("containers", "warm-up"): [h100] * 2,
        ("containers", "evaluate"): [h100],
        ("containers", "train"): [h100] * 2,
        ("containers", "logs"): [],
        ("partitions", "main"): ["1g.10gb+me", "2g.20gb", "2g.20gb"],
        ("replica", "main"): ["NVIDIA L4"],
    }
    namespace.empty()
    wait_for(lambda: not node.ledger_entries() and set(node.offered()) == offered, "the devices to be offered again")

    results = [convert(path) for path in RUN_AS_THEY_ARE]
    assert {result.exit_code for result in results} == {0}
    apply_in_turn(namespace, (result.stdout for result in results))
    after = seen_inside(namespace)
    assert len(namespace.items("resourceclaims")) == 7
    assert {key: kinds(after[key]) for key in after} == {key: kinds(before[key]) for key in before}
    assert overlaps(after) == overlaps(before)
    assert "share" in namespace.allocated("replica")[0]


def test_hami_pods_get_at_least_what_they_asked_for(start_driver, namespace):
    """HAMi is not installed, so the originals cannot run. On either side of the L40S are shares that would not do."""
    rules = [shares("L40S", 3), shares("A100", 8), shares("L4", 4)]
    start_driver("l4:1,a100-80gb:1,l40s:1,a100-80gb:1,l4:1", {"gpus": rules})
    apply_in_turn(namespace, (convert(text).stdout for text in HAMI.read_text().split("---\n")))
    seen = {name: kinds(printed) for (name, _), printed in seen_inside(namespace).items()}
    assert seen == {"hami-memory": ["NVIDIA L40S"], "hami-percentage": ["NVIDIA L40S"]}

    # No share is this large, so two add up to it.
    large = legacy_pod("large")
    large["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpumem"] = 20000
    apply(namespace, convert(yaml.safe_dump(large)).stdout)
    assert len(namespace.gpus_in(namespace.wait_running("large"))) == 1
    assert [name.endswith("-of-8") for name in namespace.allocated("large")] == [True, True]

    # The API server also takes what the other annotations, and several shares in a container, become.
    pod = legacy_pod("all", 2)
    pod["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpumem"] = 1000
    given = {"use-gputype": "RTX 4090,it's (new)", "use-gpuuuid": "GPU-a,GPU-b", "nouse-gpuuuid": "c", "numa-bind": "1"}
    pod["metadata"]["annotations"] = {f"nvidia.com/{key}": value for key, value in given.items()}
    apply(namespace, convert(yaml.safe_dump(pod)).stdout, "--dry-run=server")


def test_the_operators_values_install_and_serve_its_replicas(install_chart, node, namespace):
    chart = install_chart("h100:2", values=yaml.safe_load(convert(VALUES).stdout))
    node.wait_allocatable(8)
    assert len(namespace.gpus_in(namespace.run(legacy_pod("replica")))) == 1

    everything = {
        "driver": {"enabled": False},
        "toolkit": {"env": [{"name": "CONTAINERD_SOCKET", "value": "/run/k3s/containerd/containerd.sock"}]},
        "hostPaths": {"kubeletRootDir": "/var/lib/k0s/kubelet"},
        "gds": {"enabled": True},
        "gdrcopy": {"enabled": True},
        "daemonsets": {"labels": {"team": "n"}, "annotations": {"port": "80"}, "priorityClassName": "high"},
        "devicePlugin": {"config": {"name": "mine"}, "env": [{"name": "NVIDIA_DEV_ROOT", "value": "/"}]},
        "dcgmExporter": {"serviceMonitor": {"enabled": True, "interval": "15s", "additionalLabels": {"a": "b"}}},
    }
    ours = convert(json.dumps(everything)).stdout
    rendered = chart.helm("template", "dra-gpu", ROOT / "deploy/helm/dra-gpu", "--values=-", stdin=ours).stdout
    assert "/var/lib/k0s/kubelet" in rendered
    chart.cluster.run(
        "kubectl", "apply", "--server-side", "--force-conflicts", "--dry-run=server", "-f-", stdin=rendered
    )
