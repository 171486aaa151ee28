"""Cordon, drain and uncordon of single GPUs, beside pods of both APIs."""

import re

from dra_gpu.sim import control
from dra_gpu.sim.store import Store
from tests.cluster.manifests import deployment, legacy_pod, pod, template
from tests.waiting import wait_for


def gpu(cluster, *words, status=0):
    """What `kubectl gpu` prints."""
    done = cluster.run("kubectl", "gpu", *words, check=False)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


def containers(namespace):
    """The ID of each running container, by the name of its pod."""
    live = (each for each in namespace.items("pods") if "deletionTimestamp" not in each["metadata"])
    statuses = ((each["metadata"]["name"], each["status"].get("containerStatuses", [{}])[0]) for each in live)
    return {name: status["containerID"] for name, status in statuses if "running" in status.get("state", {})}


def wait_containers(namespace, count):
    def running():
        return len(found := containers(namespace)) == count and found

    return wait_for(running, f"{count} containers to run", namespace.kubelet_seconds, every=0.3)


def budget(app, available):
    spec = {"minAvailable": available, "selector": {"matchLabels": {"app": app}}}
    return {"apiVersion": "policy/v1", "kind": "PodDisruptionBudget", "metadata": {"name": app}, "spec": spec}


def test_draining_one_gpu_of_eight_disturbs_no_other_container(driver, cluster, node, namespace):
    node.wait_allocatable(8)
    namespace.create(deployment(legacy_pod("legacy"), 4), budget("legacy", 4))
    wait_containers(namespace, 4)
    wait_for(lambda: len(node.offered()) == 4, "the legacy pods' GPUs to leave the slices")
    namespace.create(template("gpu"))
    namespace.schedule_in_turn([pod(f"bare-{number}", templates=["gpu"]) for number in range(4)])
    before = wait_containers(namespace, 8)
    minors = {name: namespace.gpus_in(name)[0] for name in before}
    assert sorted(minors.values()) == list(range(8))
    legacy = min(name for name in before if name.startswith("legacy"))
    first, second = f"gpu-{minors[legacy]}", f"gpu-{minors['bare-0']}"

    # A bare pod and a disruption budget each stop a drain, and the cordon stays.
    assert "bare-0 has no controller" in gpu(cluster, "drain", node.name, first, second, status=1)
    briefly = ("drain", node.name, first, "--timeout", "2s")  # which a busy machine can spend on the cordon
    wait_for(lambda: "disruption budget" in gpu(cluster, *briefly, status=1), "the budget's refusal")
    assert containers(namespace) == before

    namespace.api.delete("poddisruptionbudgets", "legacy", namespace.name)
    printed = gpu(cluster, "drain", node.name, first, second, "--force", "--timeout", "90s")
    assert sorted(re.findall(r"^pod \S+/(\S+) evicted$", printed, re.M)) == ["bare-0", legacy]
    assert printed.endswith(f"{node.name}/{first} drained\n{node.name}/{second} drained\n")
    assert len(node.ledger_entries()) == 6
    others = {name: found for name, found in before.items() if name not in (legacy, "bare-0")}
    assert containers(namespace) == others

    # A reset touches no other GPU, although this NVIDIA driver opens them all together and the others have processes.
    for name in others:
        control.add_process(driver.gpus, minors[name], 4242)
    assert "A pod holds it" in gpu(cluster, "reset", node.name, f"gpu-{minors['bare-1']}", status=1)
    assert "Its GPUs are gpu-0" in gpu(cluster, "reset", node.name, "gpu-8", status=2)
    assert f"{node.name}/{first} reset\nIt stays cordoned" in gpu(cluster, "reset", node.name, first)
    store = Store(driver.gpus)
    assert [board.minor for board in store.node().boards if store.gpu(board.uuid).epoch] == [minors[legacy]]
    assert containers(namespace) == others and not store.node().lists_unattached

    # The node stays schedulable, and neither API gives out a drained GPU.
    (replacement,) = {each["metadata"]["name"] for each in namespace.items("pods")} - before.keys()
    namespace.create(pod("late", templates=["gpu"]))
    namespace.wait_pending(replacement), namespace.wait_pending("late")
    others["plain"] = namespace.run(pod("plain"))["status"]["containerStatuses"][0]["containerID"]
    assert not node.get()["spec"].get("unschedulable") and not node.get()["spec"].get("taints")
    namespace.delete("late")

    assert gpu(cluster, "uncordon", node.name, first) == f"{node.name}/{first} uncordoned\n"
    assert namespace.gpus_in(namespace.wait_running(replacement)) == [minors[legacy]]
    assert containers(namespace).items() >= others.items()
    assert not [event for event in node.events() + namespace.events() if re.match("GPU(Unhealthy|Failed)", event)]
