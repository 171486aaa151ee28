"""The installed chart, from `helm install` to `helm uninstall`."""

import json
import shutil
from pathlib import Path

import pytest

from dra_gpu.core.kube.conditions import REBOOT
from dra_gpu.sim.cluster.annotator import REASON, REFUSAL
from dra_gpu.sim.cluster.api import ApiError
from dra_gpu.sim.cluster.driver import example
from dra_gpu.sim.cluster.images import BUSYBOX
from tests.cluster import manifests
from tests.cluster.chart import NAMESPACE, RELEASE, is_ready, token_for
from tests.cluster.image import REPOSITORY, ROOT
from tests.waiting import wait_for

pytest_plugins = ["tests.cluster.chart"]
pytestmark = pytest.mark.cluster(containerd=2)

EARLIER_VERSIONS = [
    pytest.param(version, marks=[pytest.mark.cluster(version=version, containerd=1), pytest.mark.long])
    for version in ("1.33", "1.32")
]


def run_example(namespace):
    pod = namespace.run(example("one-gpu.yaml", BUSYBOX))
    assert len(namespace.gpus_in(pod)) == 1
    assert "NVIDIA H100" in wait_for(lambda: namespace.logs(pod), "nvidia-smi's output")
    return pod


def wait_reported(chart, node, text):
    """Wait until the readiness probe, the log and an Event all have this text."""
    wait_for(lambda: chart.pod()["status"]["containerStatuses"][0]["started"], "the startup probe", every=0.3)
    wait_for(lambda: (answer := chart.http_get("/readyz"))[0] == 503 and text in answer[1], "readiness to say it")
    chart.wait_log(text)
    wait_for(lambda: any(text in event for event in node.events()), "an Event to say it", every=0.3)
    assert chart.http_get("/healthz")[0] == 200
    assert not is_ready(chart.pod())


def install_with_folders(chart, folders):
    """Install the chart, stopped, with these folders of the machine's mounted into dra-gpu's pod."""
    chart.stop()
    chart.install(wait=False)
    mounts = [{"name": f"test-{n}", "mountPath": path} for n, path in enumerate(folders)]
    volumes = [{"name": f"test-{n}", "hostPath": {"path": str(path)}} for n, path in enumerate(folders.values())]
    spec = {"volumes": volumes, "containers": [{"name": "driver", "volumeMounts": mounts}]}
    patch = json.dumps({"spec": {"template": {"spec": spec}}})
    chart.cluster.run("kubectl", "patch", "daemonset", RELEASE, f"--namespace={NAMESPACE}", f"--patch={patch}")


def claim_churn(namespace):
    template, pod = manifests.claim_pod("claims", script="nvidia-smi -L")
    return namespace.create(template, manifests.job(pod, completions=10_000, parallelism=3, backoffLimit=0))


def roll_under(chart, namespace, jobs, times=1):
    """Upgrade while these Jobs go on, and see each of them progress with every dra-gpu pod."""

    def wait_progress():
        def succeeded(job):
            status = namespace.get("jobs", job["metadata"]["name"])["status"]
            assert not any(each["type"] == "Failed" for each in status.get("conditions", [])), status
            return status.get("succeeded", 0)

        for job in jobs:
            goal = succeeded(job) + job["spec"]["parallelism"] + 1
            wait_for(lambda job=job, goal=goal: succeeded(job) >= goal, "more pods to finish", every=0.3)

    wait_progress()
    for _ in range(times):
        before = chart.pod()["metadata"]["uid"]
        chart.roll()
        assert chart.pod()["metadata"]["uid"] != before
        wait_progress()


@pytest.mark.parametrize("version", ["default", *EARLIER_VERSIONS])
def test_install_upgrade_and_uninstall(version, chart, node, namespace):
    pod = run_example(namespace)
    node.wait_allocatable(7)
    wait_for(lambda: node.labels().get("nvidia.com/gpu.count") == "8", "the node's labels")
    assert "nvidia_dra_prepared_devices" in chart.http_get("/metrics")[1]
    chart.roll()
    namespace.run(manifests.claim_pod("after-upgrade"))
    assert "forbidden" not in chart.log().lower()

    chart.uninstall()
    assert not chart.api.items("deviceclasses") + chart.api.items("validatingadmissionpolicies")
    assert namespace.pod(pod)["status"]["containerStatuses"] == pod["status"]["containerStatuses"]
    assert "NVIDIA H100" in namespace.sh(pod, "nvidia-smi -L")

    # As the docs say, dra-gpu carries on from its ledger.
    namespace.delete(pod, "after-upgrade", wait=False)
    chart.install()
    namespace.wait_gone(pod)
    namespace.wait_gone("after-upgrade")
    node.wait_allocatable(8)

    chart.uninstall()
    node.patch_conditions(chart.api, [{"type": REBOOT, "status": "True", "reason": "Test"}])
    assert node.conditions()
    last_steps = (ROOT / "docs/install.md").read_text().rpartition("```sh")[2].partition("```")[0]
    chart.cluster.run("sh", "-ec", last_steps, env={"NODE": node.name})
    metadata = node.get()["metadata"]
    assert [key for key in metadata["labels"] | metadata["annotations"] if "nvidia" in key] == []
    assert not node.conditions()
    assert (list(node.cdi_folder.iterdir()), node.state_folder.exists()) == ([], False)


@pytest.mark.long
def test_a_rolling_upgrade_fails_no_prepare_and_keeps_the_slices(chart, node, namespace):
    slices = {each["metadata"]["uid"] for each in node.slices()}
    roll_under(chart, namespace, [claim_churn(namespace)])
    # Kubelet's own read of a new claim is sometimes refused, and then dra-gpu is not called.
    assert [event for event in namespace.events() if event.startswith(REASON) and REFUSAL not in event] == []
    assert {each["metadata"]["uid"] for each in node.slices()} == slices


def test_dra_gpu_carries_on_after_a_kill(chart, namespace):
    pod = run_example(namespace)
    first = chart.pod()
    chart.kill()
    assert "NVIDIA H100" in namespace.sh(pod, "nvidia-smi -L")
    second = chart.start().pod()
    chart.restart()
    assert len({each["metadata"]["uid"] for each in (first, second, chart.pod())}) == 3
    namespace.delete(pod)
    wait_for(lambda: [line["freed"] for line in chart.log_lines(event="unprepared")] == [True], "the GPU to be freed")


def test_config_follows_the_configmap_and_the_nodes_label_without_a_restart(install_chart, node):
    chart = install_chart("l4:1")
    before = chart.pod()["status"]["containerStatuses"][0]["containerID"]

    def wait_shares(count):
        def shares():
            return sum(device["attributes"]["type"]["string"] == "share" for device in node.devices().values())

        wait_for(lambda: shares() == count, f"{count} shares", every=0.2)

    chart.write_config({"gpus": [{"shares": 2}]})
    wait_shares(2)
    chart.write_config({"gpus": [{"shares": 5}]}, name="fine")
    chart.api.patch("nodes", node.name, {"metadata": {"labels": {"nvidia.com/device-plugin.config": "fine"}}})
    wait_shares(5)
    assert chart.pod()["status"]["containerStatuses"][0]["containerID"] == before


@pytest.mark.skipif(Path("/proc/driver/nvidia").exists(), reason="this machine has an NVIDIA device")
def test_the_plain_manifests_are_ready_and_idle_on_a_node_without_gpus(make_chart, cluster, node, image, tmp_path):
    chart = make_chart(gpus=None)
    folder = shutil.copytree(ROOT / "deploy/manifests", tmp_path / "manifests")
    kustomization = folder / "kustomization.yaml"
    edited = f"newName: {REPOSITORY}\n    newTag: '{image.tag}'"
    kustomization.write_text(kustomization.read_text().replace("newName: registry.example/dra-gpu", edited))
    before = node.get()["metadata"]

    cluster.run("kubectl", "apply", "-k", folder)
    chart.wait_ready()
    after = node.get()["metadata"]
    assert (after["labels"], after["annotations"]) == (before["labels"], before["annotations"])
    assert node.slices() == []
    assert chart.log_lines(level="info")
    assert chart.log_lines(level="warning") + chart.log_lines(level="error") == []

    # A driver root that is mounted after the pod has started.
    cluster.run("sh", "-ec", "mkdir -p /run/late && mount -t tmpfs tmpfs /run/late && touch /run/late/file")
    chart.exec("test", "-e", "/host-root/run/late/file")

    # The throw-away cluster has no place in a privileged image.
    assert "demo" in chart.exec("dra-gpu", "--help").stdout
    demo = chart.exec("dra-gpu", "demo", check=False)
    assert demo.returncode == 2 and "not part of the container image" in demo.stderr
    cluster.run("umount", "/run/late")
    cluster.run("kubectl", "delete", "--wait=false", "-f", folder / "dra-gpu.yaml")


def test_a_wrong_driver_root_is_reported_with_the_places_searched(make_chart, make_gpus, node):
    """Not simulated: the pod looks for the real NVML, on a node whose sysfs shows an NVIDIA board."""
    chart, sysfs = make_chart(gpus=None, values={"nvidiaDriverRoot": "/run/nvidia/driver"}), make_gpus("h100:1") / "sys"
    install_with_folders(chart, {"/sys/bus/pci": sysfs / "bus/pci", "/sys/devices": sysfs / "devices"})
    chart.start(wait=False)
    wait_reported(chart, node, "/run/nvidia/driver: libnvidia-ml.so.1 is missing")
    assert "/usr/lib64" in chart.http_get("/readyz")[1].partition("Searched")[2]
    link = chart.exec("readlink", "/var/run/nvidia-persistenced").stdout.strip()
    assert link == "/host-root/run/nvidia/driver/run/nvidia-persistenced"


def test_an_nvidia_driver_that_arrives_later_is_used_without_a_restart(make_chart, node, namespace):
    chart = make_chart("h100:1")
    (chart.gpus / "usr").rename(chart.gpus / "elsewhere")
    chart.install(wait=False)
    wait_reported(chart, node, "correct the driver root")

    (chart.gpus / "elsewhere").rename(chart.gpus / "usr")
    chart.wait_ready()
    run_example(namespace)
    assert chart.pod()["status"]["containerStatuses"][0]["restartCount"] == 0


def test_the_pod_is_not_ready_while_the_runtime_does_not_read_its_cdi_root(install_chart, node):
    chart = install_chart("h100:1", values={"cdiRoot": "/var/run/cdi/unread"}, wait=False)
    wait_reported(chart, node, "dra-gpu writes them to /var/run/cdi/unread")
    assert node.offered() == {}


@pytest.mark.cluster(cdi=False)
def test_a_runtime_without_cdi_is_reported_and_no_pod_starts_without_its_gpu(install_chart, node, namespace):
    chart = install_chart("h100:2", wait=False)
    wait_reported(chart, node, "enable_cdi")

    namespace.wait_pending(namespace.create(example("one-gpu.yaml", BUSYBOX)))
    node.wait_allocatable(2)
    assert len(namespace.gpus_in(namespace.run(manifests.legacy_pod("legacy")))) == 1


@pytest.mark.long
def test_a_rotated_token_is_used(make_chart, cluster, namespace, tmp_path):
    """Kubelet rotates a token after 8 minutes at the earliest, so the test stands in for it."""
    chart, api = make_chart("h100:1"), cluster.api
    folder = tmp_path / "serviceaccount"
    folder.mkdir()
    shutil.copy(cluster.folder / "tls.crt", folder / "ca.crt")
    (folder / "namespace").write_text(NAMESPACE)

    def rotate(name):
        holder = manifests.pod(name, script="true", nodeName=cluster.node_name, serviceAccountName=RELEASE)
        token = token_for(api, api.create(holder, NAMESPACE))
        (folder / "draft").write_text(token)
        (folder / "draft").replace(folder / "token")
        return api.with_token(token)

    def is_revoked(client):
        try:
            client.request("GET", "/api/v1/nodes")
        except ApiError as error:
            return error.status == 401

    install_with_folders(chart, {"/var/run/secrets/kubernetes.io/serviceaccount": folder})
    first = rotate("first")
    chart.start()

    rotate("second")
    api.delete("pods", "first", NAMESPACE)
    wait_for(lambda: is_revoked(first), "the first token to be refused", every=0.5)
    run_example(namespace)
