"""The throw-away cluster itself, and how it is put back between tests."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from dra_gpu.sim.cluster import annotator, cgroups
from dra_gpu.sim.cluster.driver import apply_device_classes
from dra_gpu.sim.cluster.first_process import KUBELET_SYSCTLS
from tests.cluster.manifests import claim_pod, container, job, legacy_pod, pod, with_host_folder
from tests.waiting import wait_for

REFUSED = (
    'Failed to prepare dynamic resources: fetch ResourceClaim a: resourceclaims.resource.k8s.io "a" is forbidden: '
    "no relationship found between node 'gpu-node' and this object"
)
OWNER = """
import signal, sys
from dra_gpu.sim.cluster.cluster import Cluster
from tests.cluster.manifests import pod
from tests.cluster.namespace import Namespace

signal.signal(signal.SIGINT, signal.default_int_handler)
with Cluster() as cluster:
    Namespace(cluster, "doomed").run(pod("stubborn", script="trap '' TERM; sleep inf"))
    print(cluster.folder, flush=True)
    sys.stdin.read()
"""


def test_a_plain_pod_runs_as_on_a_real_node(cluster, namespace, tmp_path):
    (tmp_path / "greeting").write_text("hello")
    server = with_host_folder(pod("server", script="echo up; exec httpd -f -p 8000 -h /host"), tmp_path)
    running = namespace.run(server)

    assert f"/kubepods/besteffort/pod{running['metadata']['uid']}" in cluster.run("find", cgroups.ROOT).stdout
    assert namespace.gpus_in("server") == []
    wait_for(lambda: namespace.logs("server") == "up\n", "its log")
    wait_for(lambda: ":8000" in namespace.sh("server", "netstat -ltn"), "it to listen")
    assert cluster.http_get(8000, "/greeting", running["status"]["podIP"]) == (200, "hello")
    assert namespace.exec("server", "sh", "-c", "nc $KUBERNETES_SERVICE_HOST 443 -e true").returncode == 0
    assert cluster.run("kubectl", "exec", "-n", namespace.name, "server", "--", "hostname").stdout == "server\n"


def test_flock_in_the_image_tells_a_held_lock_from_a_free_one(namespace):
    namespace.run(pod("locker"))
    assert namespace.exec("locker", "flock", "/tmp/a", "flock", "-n", "/tmp/b", "true").returncode == 0
    assert namespace.exec("locker", "flock", "/tmp/a", "flock", "-n", "/tmp/a", "true", check=False).returncode == 1


def test_gpus_in_sees_only_the_device_nodes_of_gpus(namespace):
    namespace.run(pod("nodes"))
    namespace.sh("nodes", "cd /dev; mkdir nvidia-caps; touch nvidia10 nvidia2 nvidiactl nvidia-caps/nvidia-cap21")
    assert (namespace.gpus_in("nodes"), namespace.caps_in("nodes")) == ([2, 10], [21])


def test_the_debian_image_runs_python_in_a_job(namespace, debian_image):
    namespace.wait_complete(namespace.create(job(pod("python", image=debian_image, script="python3 -c 'import ssl'"))))


def test_the_annotator_touches_only_pods_whose_claim_kubelet_was_refused(namespace):
    events = {
        "driver-error": (annotator.REASON, "Failed to prepare dynamic resources: the GPU is in use"),
        "volume": ("FailedMount", REFUSED),
        "successor": (annotator.REASON, REFUSED),
        "refused": (annotator.REASON, REFUSED),
    }
    for name, (reason, message) in events.items():
        uid = namespace.create(pod(name, schedulerName="none"))["metadata"]["uid"]
        uid = "of-an-earlier-pod" if name == "successor" else uid
        about = {"kind": "Pod", "namespace": namespace.name, "name": name, "uid": uid}
        event = {"metadata": {"name": name}, "involvedObject": about, "reason": reason, "message": message}
        namespace.create({"apiVersion": "v1", "kind": "Event", **event})

    def annotated():
        return [name for name in events if namespace.pod(name)["metadata"].get("annotations")]

    wait_for(lambda: "refused" in annotated(), "the annotation")  # events are handled in order
    assert annotated() == ["refused"]


def test_after_a_reset_dra_gpu_adopts_no_pod_of_the_last_test(start_driver, namespace, node):
    earlier = start_driver("h100:1")
    node.wait_allocatable(1)
    namespace.run(legacy_pod("slow", script="trap '' TERM; sleep inf", terminationGracePeriodSeconds=8))
    earlier.kill()
    namespace.delete("slow", force=True)
    node.reset()

    later = start_driver("h100:1")
    rebuilt = wait_for(lambda: later.log_lines(event="the ledger is complete"), "the ledger")
    assert [line["holders"] for line in rebuilt] == [0]


def test_a_container_outlives_the_components(cluster, namespace):
    namespace.run(pod("survivor"))
    namespace.sh("survivor", "touch /tmp/mark")
    cluster.restart("kubelet", "containerd", "kube-apiserver")
    namespace.run(pod("newcomer"))
    assert namespace.sh("survivor", "ls /tmp") == "mark"


def test_a_reboot_ends_containers_and_empties_run_but_keeps_the_disk(cluster, node, namespace):
    namespace.run(pod("phoenix", container(), restartPolicy="Always"))
    cluster.run("touch", "/var/run/volatile", "/var/lib/durable")
    assert cluster.path("/var/run/volatile").exists()
    boot = node.get()["status"]["nodeInfo"]["bootID"]

    cluster.reboot()

    assert not cluster.path("/var/run/volatile").exists()
    assert cluster.path("/var/lib/durable").exists()
    assert not Path("/var/lib/durable").exists()
    assert node.get()["status"]["nodeInfo"]["bootID"] != boot
    wait_for(lambda: namespace.pod("phoenix")["status"]["containerStatuses"][0]["restartCount"], "a restart")


@pytest.mark.parametrize(
    "version",
    [
        pytest.param("v1", id="default"),
        pytest.param("v1beta2", id="1.33", marks=pytest.mark.cluster(version="1.33", gates=["DRADeviceTaints"])),
        pytest.param("v1beta1", id="1.32", marks=pytest.mark.cluster(version="1.32")),
    ],
)
def test_the_scheduler_considers_claims(cluster, namespace, version):
    apply_device_classes(cluster.api)
    assert "cannot allocate all claims" in namespace.wait_pending(namespace.create(claim_pod("unserved")))
    assert cluster.api.resource("ResourceClaim").api_version == f"resource.k8s.io/{version}"


def test_the_node_cannot_reach_the_machines_cgroups_through_a_second_mount(cluster, tmp_path):
    script = "from dra_gpu.sim.cluster import cgroups; cgroups.mount_as_root(); print(open('/proc/mounts').read())"
    with_copy = ["unshare", "--mount", "sh", "-ec", 'mount --rbind /sys/fs/cgroup "$0"; exec "$@"', tmp_path]
    mounts = cluster.run(*with_copy, sys.executable, "-c", script).stdout.strip().splitlines()
    reachable = [Path(line.split()[1]) for line in mounts if line.split()[2] in ("cgroup", "cgroup2")]
    assert reachable
    assert [path for path in reachable if not path.is_relative_to(cgroups.ROOT)] == []


def machine_state():
    sysctls = [path.read_text() for name in KUBELET_SYSCTLS if (path := Path("/proc/sys", name)).exists()]
    paths = ("/var/lib/kubelet", "/var/lib/cni", "/var/log/pods", "/opt/containerd", "/usr/libexec/kubernetes")
    return sysctls, [Path(path).expanduser().exists() for path in (*paths, "~/.kube", "/run/containerd")]


def is_alive(process):
    try:
        return Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL], ids=lambda ending: ending.name)
def test_nothing_outlives_the_owner(can_run_clusters, ending):
    before = machine_state()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", OWNER], cwd=Path(__file__).parents[2], **pipes) as owner:
        folder = Path(owner.stdout.readline().strip())
        groups = [Path(group) for group in json.loads((folder / "cgroups.json").read_text())]
        lists = list(groups[0].rglob("cgroup.procs"))
        processes = [process for listed in lists for process in listed.read_text().split()]
        assert any("kubepods" in listed.parts and listed.read_text() for listed in lists)

        owner.send_signal(ending)
        owner.wait()

    wait_for(lambda: not folder.exists(), "the folder to go")
    assert [group for group in groups if group.exists()] == []
    wait_for(lambda: not any(map(is_alive, processes)), "the processes to end")
    assert machine_state() == before
