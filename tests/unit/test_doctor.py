"""`dra-gpu doctor` on a made-up node. Every path and socket that it is given lies in the test's own folder."""

import fcntl
import json
import os
import re
import shutil
import socket
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from dra_gpu.cli import inspect
from dra_gpu.cli.doctor import command
from dra_gpu.core.config.model import Config
from dra_gpu.core.gpu.repair import Attempt, History
from dra_gpu.core.kube.driver_upgrade import LONGEST_SECONDS, Upgrade
from dra_gpu.core.kube.node_status import ANNOTATION
from dra_gpu.core.kube.objects import node_from
from dra_gpu.core.ledger.device_ref import DeviceRef
from dra_gpu.core.ledger.entries import Change, GrantedDevice, LedgerEntry
from dra_gpu.core.view import Features
from dra_gpu.daemon.instance import Instance
from dra_gpu.daemon.probes import serve_probes
from dra_gpu.daemon.settings import Settings
from dra_gpu.doctor import cluster as cluster_checks
from dra_gpu.doctor import device_classes
from dra_gpu.doctor.checks import CHECKS
from dra_gpu.doctor.facts import NodeFacts
from dra_gpu.kubelet.api import cri_pb2 as cri
from dra_gpu.kubelet.api import pod_resources_pb2 as resources
from dra_gpu.kubelet.rpc import Server
from dra_gpu.node.cdi.spec_store import CdiSpecStore
from dra_gpu.node.gpu import examination
from dra_gpu.node.gpu.reset_history import ResetHistory
from dra_gpu.node.gpu.saved import StoredValue
from dra_gpu.node.ledger.locks import Locks
from dra_gpu.node.ledger.store import Ledger
from dra_gpu.sim import control
from tests.leftovers import mps_socket, set_compute_mode, set_time_slice
from tests.simulated_hardware import Rig
from tests.trees import snapshot
from tests.waiting import wait_for


class Node:
    def __init__(self, folder):
        self.folder, self.host, self.servers = folder, folder / "host", []
        self.rig = Rig(folder).create("l4:2")
        self.sim, kubelet = self.rig.sim, folder / "kubelet"
        self.settings = Settings(
            "node-1",
            cdi_root=folder / "cdi",
            plugins_folder=kubelet / "plugins",
            registry_folder=kubelet / "registry",
            device_plugin_folder=kubelet / "legacy",
            pod_resources_socket=kubelet / "resources.sock",
        )
        self.rig.state_dir = self.state = self.settings.state_folder
        self.host.mkdir()

    def listen(self, path):
        path.parent.mkdir(parents=True, exist_ok=True)
        self.servers.append(server := socket.socket(socket.AF_UNIX))
        server.bind(str(path))
        server.listen(64)
        return server

    def serve(self, path, api, **answers):
        (service,) = api.DESCRIPTOR.services_by_name.values()
        handlers = {method.name: lambda *_, name=method.name: answers[name]() for method in service.methods}
        self.servers.append(Server(path, [(service, handlers)], 2))

    def start_kubelet(self):
        self.settings.registry_folder.mkdir(parents=True)
        self.settings.plugins_folder.mkdir(exist_ok=True)
        self.listen(self.settings.device_plugin_folder / "kubelet.sock")
        answer = resources.AllocatableResourcesResponse
        self.serve(self.settings.pod_resources_socket, resources, GetAllocatableResources=answer)

    def start_containerd(self):
        """Returns its settings, to be changed at will."""
        nvidia = {"options": {"BinaryName": "/usr/bin/nvidia-container-runtime"}}
        runtimes = {"defaultRuntimeName": "runc", "runtimes": {"runc": {"options": None}, "nvidia": nvidia}}
        settings = {"enableCDI": True, "cdiSpecDirs": [str(self.settings.cdi_root)], "containerd": runtimes}
        self.serve(
            self.host / "run/containerd/containerd.sock",
            cri,
            ListPodSandbox=cri.ListPodSandboxResponse,
            Version=lambda: cri.VersionResponse(runtime_name="containerd", runtime_version="1.7.24"),
            Status=lambda: cri.StatusResponse(info={"config": json.dumps(settings)}),
        )
        return settings

    def write_ledger(self, *entries):
        ledger = Ledger(self.state / "ledger")
        for entry in entries:
            ledger.put(entry)
            CdiSpecStore(self.settings.cdi_root).write_copy(entry)
        ledger.mark_complete(0)

    def run(self, *flags):
        settings = self.settings
        variables = {
            "DRA_GPU_SIMULATE": self.sim,
            "HOST_ROOT": self.host,
            "NODE_NAME": settings.node_name,
            "KUBECONFIG": self.folder / "no-kubeconfig",
            "CDI_ROOT": settings.cdi_root,
            "KUBELET_PLUGINS_DIRECTORY_PATH": settings.plugins_folder,
            "KUBELET_REGISTRAR_DIRECTORY_PATH": settings.registry_folder,
            "DEVICE_PLUGIN_DIRECTORY": settings.device_plugin_folder,
            "POD_RESOURCES_SOCKET": settings.pod_resources_socket,
        }
        unset = dict.fromkeys(("KUBERNETES_SERVICE_HOST", "HTTP_ENDPOINT", "RUNTIME_SOCKET", "CONFIG_FILE"))
        environment = unset | {name: str(value) for name, value in variables.items()} | {"FORCE_COLOR": None}
        return CliRunner().invoke(command, list(map(str, flags)), env=environment, catch_exceptions=False)

    def examine(self, *flags):
        """By check, lines of "status: message". Whatever it finds, it must change nothing."""
        before = snapshot(self.folder, but=self.sim / "simulator")
        result = self.run("-o", "json", *flags)
        assert snapshot(self.folder, but=self.sim / "simulator") == before
        report, found = json.loads(result.stdout), {}
        for finding in report["findings"]:
            found[finding["check"]] = found.get(finding["check"], "") + f"{finding['status']}: {finding['message']}\n"
        assert list(found) == list(CHECKS)
        assert result.exit_code == (report["counts"]["failed"] > 0)
        return found


@pytest.fixture
def node():
    with tempfile.TemporaryDirectory() as folder:  # short enough for sockets
        node = Node(Path(folder))
        yield node
        node.rig.stop()
        for server in node.servers:
            server.stop() if isinstance(server, Server) else server.close()


@pytest.fixture
def without_nvml(node):
    """For checks of the upper layers, which then need no child process."""
    control.unload_driver(node.sim)


def having(status, found):
    return [check for check, lines in found.items() if re.search(f"^{status}:", lines, re.M)]


def entry(name, state="active"):
    return LedgerEntry(name, "dra", state, (GrantedDevice("gpu-0", DeviceRef("GPU-0")),), "ns", name)


def test_without_kubelet_or_a_cluster_it_says_what_it_could_not_check(node):
    found = node.examine()
    assert having("ok", found) == [
        *list(CHECKS)[:5],
        "leftovers",
        "hooks",
        "config",
        "models",
        "mps",
        "memory-limits",
        "vfio",
    ]
    assert having("skipped", found) == [
        check for check in list(CHECKS)[8:] if check not in ("config", "models", "mps", "memory-limits", "vfio")
    ]
    assert found["persistence"].startswith("warning: persistence mode is off on gpu-0, gpu-1,")
    assert found["gpus"].startswith("ok: NVML shows no fault on 2 NVIDIA L4. It tells of no earlier XID")


def test_a_working_node_passes(node):
    control.set_persistence(node.sim, True)
    node.start_kubelet(), node.start_containerd(), node.write_ledger(entry("a"))
    ours = Instance(node.settings, Locks(node.state / "locks"))
    ours.take_name()
    node.listen(ours.registration_socket)
    (node.folder / "config.yaml").write_text("version: v1")
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = free.getsockname()
    serve_probes(address, tuple, tuple, "/metrics", bytes)
    found = node.examine("--config", node.folder / "config.yaml", "--http-endpoint", f"127.0.0.1:{address[1]}")
    unasked = node.examine()
    ours.give_up_name()
    assert set(CHECKS) - set(having("ok", found)) == {"cluster", "feature-gates", "device-classes"}
    # Without the flags, the running daemon's configuration and readiness are unknown.
    assert set(having("skipped", unasked)) - set(having("skipped", found)) == {
        "vfio",
        "config",
        "mps",
        "memory-limits",
        "daemon",
    }
    assert "1 holder" in found["ledger"]


@pytest.mark.parametrize(
    ("harm", "check", "fix"),
    [
        (control.unload_driver, "kernel-driver", "modprobe nvidia"),
        (lambda sim: shutil.rmtree(sim / "usr/lib"), "libraries", "libnvidia-ml.so.1"),
        (lambda sim: (sim / "dev/nvidiactl").unlink(), "device-nodes", "Run nvidia-smi once"),
        (lambda sim: control.fail(sim, "LIB_RM_VERSION_MISMATCH", call="nvmlInit"), "gpus", "reloading its modules"),
        (lambda sim: control.set_recovery_action(sim, 1, 1), "gpus", "gpu-1 (GPU-"),
        (lambda sim: control.lose(sim, 1), "gpus", "cannot be identified"),
    ],
)
def test_a_broken_layer_is_the_only_failure(node, harm, check, fix):
    harm(node.sim)
    found = node.examine()
    assert having("failed", found) == [check]
    assert fix in found[check]
    assert found["gpus"].startswith("skipped") == (check != "gpus")


def test_it_loads_no_module_and_lets_nvml_create_no_node(node):
    modprobe, devices = node.sim / "usr/bin/nvidia-modprobe", node.sim / "proc/devices"
    modprobe.write_text(f"#!/bin/sh\ntouch {node.folder}/modprobe-ran\n")
    modprobe.chmod(0o755)
    devices.write_text(devices.read_text().replace("nvidia-uvm", "other"))
    (node.sim / "dev/nvidia1").unlink()
    found = node.examine()
    assert "nvidia-modprobe -u -c=0" in found["device-nodes"]
    assert found["gpus"].startswith("skipped")


def test_an_xid_that_only_the_daemon_saw_is_reported(node):
    node.rig.start()
    node.rig.until_watched(0)
    control.xid(node.sim, 0, 110)
    wait_for(node.rig.faults)
    node.rig.stop()
    assert re.search(r"failed: gpu-0 .* XID 110", node.examine()["gpus"])


@pytest.mark.parametrize(
    ("systemd", "runc", "expected"),
    [
        ("239", "1.2.5", "warning: .* with systemd 239 "),
        ("255", "1.1.4-0ubuntu1~22.04.1", "warning: .* with runc 1.1.4 "),
        ("252-46.el9", "1.1.7", "ok: none are needed with systemd 252 and runc 1.1.7"),
        ("255", None, "skipped: .* version of runc is unknown"),
        (None, "1.2.5", "skipped: .* version of systemd is unknown"),
    ],
)
def test_only_an_old_systemd_or_runc_needs_links_in_dev_char(node, systemd, runc, expected):
    shutil.rmtree(node.sim / "usr/lib")
    for folder in "run/systemd/system", "dev/char", "usr/lib64/systemd", "usr/sbin":
        (node.host / folder).mkdir(parents=True)
    if systemd:
        (node.host / f"usr/lib64/systemd/libsystemd-shared-{systemd}.so").touch()
    if runc:
        (node.host / "usr/sbin/runc").write_text(f"#!/bin/sh\necho runc version {runc}; echo spec: 1.0.2-dev\n")
        (node.host / "usr/sbin/runc").chmod(0o755)
    (node.host / "dev/char/195:0").symlink_to("../nvidia0")
    found = node.examine()["device-links"]
    assert re.match(expected, found)
    if missing := re.search(r"/dev/char has no link for (195:1, .*?), (so|and) ", found):
        for number in missing[1].split(", "):
            (node.host / "dev/char" / number).symlink_to("../somewhere")
    assert node.examine()["device-links"].startswith("ok")


def test_what_other_tools_left_is_listed_and_our_own_changes_are_not(node):
    set_compute_mode(node.sim, 0, "EXCLUSIVE_PROCESS")
    set_time_slice(node.sim, 1, 1)
    control.add_process(node.sim, 1, os.getpid())
    address = min(path.name for path in (node.sim / "sys/bus/pci/devices").iterdir())
    (node.sim / "sys/bus/pci/drivers/vfio-pci" / address).mkdir(parents=True)
    node.write_ledger()
    node.servers.append(mps_socket(node.sim / "tmp/nvidia-mps"))
    expected = ["MPS control daemon", f"{address} is bound to vfio-pci", "gpu-0 .* EXCLUSIVE_PROCESS"]
    expected += ["gpu-1 .* time slice Short", "gpu-1 .* has a process"]
    assert re.fullmatch("".join(f"warning: .*{each}.*\n" for each in expected), node.examine()["leftovers"])

    first, second = node.rig.uuids
    grants = tuple(GrantedDevice("gpu", DeviceRef(uuid)) for uuid in (first, second))
    changes = (Change(first, "compute-mode", "0"), Change(second, "time-slice", "Default"))
    node.write_ledger(LedgerEntry("a", "dra", "active", grants, changes=changes, boot_id=node.rig.machine.boot_id()))
    assert len(node.examine()["leftovers"].splitlines()) == 2


def test_a_setting_that_cannot_be_read_is_not_called_fine(node):
    (node.sim / "usr/bin/nvidia-smi").unlink()
    assert re.fullmatch("(skipped: the time slice of GPU-.* is unknown: .*\n){2}", node.examine()["leftovers"])


def test_mig_state_that_keeps_capacity_off_offer_is_listed(node):
    shutil.rmtree(node.sim)
    node.rig.create("h100:3")
    control.mig(node.sim, 0, ["3g.40gb@4", "1g.10gb@0"])
    control.mig(node.sim, 1, ["3g.40gb@4"])
    control.mig(node.sim, 2, [])
    config = node.folder / "config.yaml"
    config.write_text("""gpus: [{select: "device.attributes['gpu.nvidia.com'].minor == 0", mig: dynamic}]""")
    found = node.examine("--config", config)
    assert re.fullmatch("warning: gpu-0 .* did not make, at memory slices 0, 4.*\n", found["leftovers"])
    assert re.search("^warning: gpu-2 is in MIG mode", found["config"], re.M)


def test_the_runtimes_settings(node, without_nvml):
    settings = node.start_containerd()
    settings["containerd"]["defaultRuntimeName"], settings["enableCDI"] = "nvidia", False
    found = node.examine()
    assert re.match("failed: .*enable_cdi = true", found["runtime"])
    assert re.match("warning: .*a pod that asks for no GPU gets all", found["default-runtime"])

    settings |= {"enableCDI": True, "cdiSpecDirs": ["/etc/cdi"]}
    toolkit = node.host / "etc/nvidia-container-runtime/config.toml"
    toolkit.parent.mkdir(parents=True)
    toolkit.write_text("accept-nvidia-visible-devices-envvar-when-unprivileged = false\n")
    found = node.examine()
    assert re.match("failed: .*from /etc/cdi.*--cdi-root", found["runtime"])
    assert found["default-runtime"].startswith("ok")


def test_a_stopped_kubelet_and_live_other_plugins_fail_but_dead_ones_do_not(node, without_nvml):
    sockets = node.settings.registry_folder / "gpu.nvidia.com-reg.sock", node.folder / "kubelet/legacy/nvidia-gpu.sock"
    servers = list(map(node.listen, sockets))
    found = node.examine()
    assert all(f"listens on {path}" in found["other-plugins"] for path in sockets)
    for flag in "--kubelet-plugins-directory-path", "--device-plugin-directory", "--pod-resources-socket":
        assert re.search(f"^failed: .*{flag}", found["kubelet"], re.M)
    assert found["daemon"].startswith("warning: dra-gpu does not run")
    for server in servers:
        server.close()
    assert node.examine()["other-plugins"].startswith("ok")


def test_what_the_user_may_not_open_neither_passes_nor_fails(node, without_nvml, monkeypatch):
    node.start_kubelet(), node.start_containerd(), node.write_ledger()
    # Root may open anything, so the kernel's answer is given for it.
    monkeypatch.setattr(os, "access", lambda path, mode: not re.search("kubelet|containerd", str(path)))
    found = node.examine()
    for check in "runtime", "default-runtime", "kubelet", "other-plugins", "ledger", "daemon":
        assert re.fullmatch("skipped: this user may not use .* Run as root.*\n", found[check])


def test_a_read_only_disk_fails_as_it_does_for_the_daemon(node, without_nvml, monkeypatch):
    node.write_ledger()
    statvfs = os.statvfs
    monkeypatch.setattr(os, "statvfs", lambda path: os.statvfs_result((*statvfs(path)[:8], os.ST_RDONLY, 255)))
    assert re.fullmatch("(failed: .* is mounted read-only.*\n)+", node.examine()["disks"])


def test_a_damaged_ledger_is_reported_and_left_as_it_is(node, without_nvml):
    node.write_ledger(entry("torn"), entry("lost"), entry("slow", "releasing"), entry("quick", "releasing"))
    folder = node.state / "ledger"
    (folder / "torn.holder").write_bytes(b"1 abc")
    (folder / "lost.holder").unlink()
    os.utime(folder / "slow.holder", (time.time() - 600,) * 2)
    os.utime(folder / "quick.holder", (time.time() + 600,) * 2)
    torn, lost, slow = node.examine()["ledger"].splitlines()
    assert re.match("failed: .*torn.holder is damaged", torn)
    assert lost.startswith("failed: the records of lost are missing")
    assert slow.startswith("warning: ns/slow has been giving up gpu-0")
    shutil.rmtree(node.settings.cdi_root)
    for path in folder.iterdir():
        path.unlink()
    assert re.match("failed: .*may not list every holder", node.examine()["ledger"])


@pytest.mark.parametrize(
    ("text", "finding"),
    [
        ("gpus: [{shraes: 4}]", "failed: .*Did you mean shares"),
        ("gpus: [{select: 'device.nothing(', exclude: true}]", "failed: .*select"),
        ("gpus: [{select: 'false', exclude: true}]", "warning: .*match"),
        ("hooks: none", "ok: .*is valid"),
        ("gpus: [{shares: memory}]", "skipped: .*only the API server can tell"),
    ],
)
def test_the_config_is_tried_on_the_gpus(node, text, finding):
    (node.folder / "config.yaml").write_text(text)
    found = node.examine("--config", node.folder / "config.yaml")
    assert re.match(finding, found["config"], re.S)
    assert found["gpus"].startswith("ok")


@pytest.mark.parametrize(
    ("text", "needs"),
    [
        ("sharing: {mps: {resources: [{name: nvidia.com/gpu, replicas: 2}]}}", "nvidia.com/gpu"),
        ("gpus: [{shares: memory, enforce: mps}]", "shared.gpu.nvidia.com"),
    ],
)
def test_a_configuration_that_needs_mps_fails_without_it(node, text, needs):
    (config := node.folder / "config.yaml").write_text(text)
    assert re.match(
        f"failed: .*no {needs} on gpu-0, gpu-1: .*mps.enabled=true", node.examine("--config", config)["mps"]
    )


def test_memory_limits_are_not_called_ok_without_a_report_from_dra_gpu(node):
    (config := node.folder / "config.yaml").write_text("gpus: [{shares: 2, enforce: cgroup}]")
    assert node.examine("--config", config)["memory-limits"].startswith("skipped: only a running dra-gpu")


def test_a_running_mps_pod_is_not_enough_without_the_programs(node):
    (config := node.folder / "config.yaml").write_text("gpus: [{shares: 2, enforce: mps}]")
    (node.state / "mps").mkdir(parents=True)
    with (node.state / "mps/supervisor.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert node.examine("--config", config)["mps"].startswith("ok: `dra-gpu mps` runs")
        (node.sim / "usr/bin/nvidia-cuda-mps-server").unlink()
        assert re.match("failed: .*nvidia-cuda-mps-server", node.examine("--config", config)["mps"])


def test_what_it_could_not_read_is_not_called_ok(node):
    node.settings.registry_folder.mkdir(parents=True)  # and no folder for device plugins
    node.state.mkdir(parents=True)
    (node.state / "health.json").write_text('{"version": 1, "val')
    control.set_persistence(node.sim, True)
    control.fail(node.sim, "NOT_SUPPORTED", call="nvmlDeviceGetPersistenceMode", gpu=1)
    (config := node.folder / "config.yaml").write_text("gpus: [{shares: 2, enforce: mpss}]")
    found = node.examine("--config", config)
    assert re.fullmatch("skipped: .*earlier XIDs are unknown: .*health.json is damaged.*\n", found["gpus"])
    assert found["persistence"] == "skipped: the persistence mode of gpu-1 is unknown.\n"
    assert re.fullmatch("skipped: there is no .*legacy in which .*\n", found["other-plugins"])
    assert found["mps"] == "skipped: it needs a valid configuration.\n"


def test_a_missing_device_class_gets_a_warning():
    client = SimpleNamespace(get=lambda path: {"items": [{"metadata": {"name": "gpu.nvidia.com"}, "spec": {}}]})
    given = {"given_config": Config(), "daemon_runs": False, "settings": Settings("n")}
    (status, message), _ = device_classes.classes(SimpleNamespace(client=client, features=Features(), **given))
    assert (status, "no DeviceClass mig.nvidia.com or shared.gpu.nvidia.com," in message) == ("warning", True)


def test_a_node_that_is_not_ready_fails():
    found = node_from({"metadata": {"uid": "u"}, "status": {"conditions": [{"type": "Ready", "status": "Unknown"}]}})
    ((status, _),) = cluster_checks.node(SimpleNamespace(node=found, settings=SimpleNamespace(node_name="n")))
    assert status == "failed"


def test_only_a_cluster_that_was_named_can_fail(node, without_nvml):
    with socket.create_server(("127.0.0.1", 0)) as reserved:
        server = f"https://127.0.0.1:{reserved.getsockname()[1]}"
        reserved.shutdown(socket.SHUT_RDWR)  # the port stays ours, and refuses connections
        context = {"name": "c", "context": {"cluster": "c"}}
        kubeconfig = {"current-context": "c", "contexts": [context], "users": []}
        kubeconfig["clusters"] = [{"name": "c", "cluster": {"server": server}}]
        (node.folder / "no-kubeconfig").write_text(json.dumps(kubeconfig))
        assert node.examine()["cluster"].startswith("skipped: cannot reach")
        found = node.examine("--kubeconfig", node.folder / "no-kubeconfig")
    assert found["cluster"].startswith("failed: cannot reach")
    assert found["feature-gates"].startswith("skipped")


def test_the_daemons_own_complaints_are_printed_as_plain_text(node, without_nvml):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = free.getsockname()
    serve_probes(address, tuple, lambda: ["[red]kubelet\x1b[2J refused."], "/metrics", bytes)
    result = node.run("--http-endpoint", f"127.0.0.1:{address[1]}")
    assert re.search(r"^failed +daemon +dra-gpu is not ready: \[red\]kubelet\\x1b\[2J refused\.$", result.stdout, re.M)
    assert "\x1b" not in result.stdout
    assert re.fullmatch(r"\d+ ok, 0 warning, 2 failed, \d+ skipped", result.stdout.splitlines()[-1])


def test_bad_usage_has_its_own_exit_status(node):
    assert node.run("--node-name", "../pods").exit_code == 2


@pytest.mark.parametrize(("version", "warns"), [("v1.33.4", False), ("v1.34.1+k3s1", True), ("v1.34.2", False)])
def test_a_kubelet_that_can_deadlock_gets_a_warning(version, warns):
    found = node_from({"metadata": {"uid": "u"}, "status": {"nodeInfo": {"kubeletVersion": version}}})
    (outcome,) = cluster_checks.node(SimpleNamespace(node=found, settings=SimpleNamespace(node_name="n")))
    assert ("deadlock" in repr(outcome)) == warns


def test_one_warning_about_the_node_hides_no_other():
    old_and_cordoned = {"spec": {"unschedulable": True}, "status": {"nodeInfo": {"kubeletVersion": "v1.34.0"}}}
    found = node_from({"metadata": {"uid": "u"}} | old_and_cordoned)
    deadlock, cordon = cluster_checks.node(SimpleNamespace(node=found, settings=SimpleNamespace(node_name="n")))
    assert "deadlock" in repr(deadlock) and "cordoned" in repr(cordon)


def test_a_paused_label_of_the_operator_is_named():
    labels = {"nvidia.com/gpu.deploy.dcgm": "paused-for-driver-upgrade", "nvidia.com/gpu.deploy.driver": "true"}
    found = node_from({"metadata": {"uid": "u", "labels": labels}})
    (outcome,) = cluster_checks.node(SimpleNamespace(node=found, settings=SimpleNamespace(node_name="n")))
    assert "warning" in repr(outcome) and "labels nvidia.com/gpu.deploy.dcgm say" in repr(outcome)


def test_a_gpu_that_dra_gpu_keeps_out_of_service_is_not_called_fine(node, monkeypatch):
    attempt = Attempt(node.rig.uuids[0], 0, node.rig.machine.boot_id(), "order", "failed", "nvidia-smi hung.")
    ResetHistory(node.state, lambda: None).change(lambda _: History((attempt,)))
    withdrawals = [{"kind": "gpu-cordoned", "message": "fan rattles"}]
    report = {"gpus": [{"name": "gpu-1", "uuid": node.rig.uuids[1], "withdrawals": withdrawals}]}
    found = node_from({"metadata": {"uid": "u", "annotations": {ANNOTATION: json.dumps(report)}}})
    monkeypatch.setattr(NodeFacts, "node", found)
    monkeypatch.setattr(NodeFacts, "daemon_runs", True)
    lines = node.examine()["gpus"]
    assert "no fault on 1 NVIDIA L4" in lines
    assert re.search(r"^failed: gpu-0 .* its reset failed. nvidia-smi hung.", lines, re.M)
    assert re.search(r"^warning: gpu-1 takes no new pods, because it is cordoned: fan rattles", lines, re.M)


def test_neither_doctor_nor_inspect_opens_nvml_during_a_driver_upgrade(node, monkeypatch):
    file, started = StoredValue(node.state / "driver-upgrade.json", Upgrade), []
    file.save(Upgrade({"nvidia.com/gpu.deploy.dcgm": time.time()}))
    flags = ["--simulate", str(node.sim), "--kubelet-plugins-directory-path", str(node.settings.plugins_folder)]
    with monkeypatch.context() as patch:
        patch.setattr(examination, "Child", lambda *given: started.append(given))
        assert node.examine()["gpus"].startswith("skipped: the GPU Operator is replacing")
        assert "the GPU Operator is replacing" in str(CliRunner().invoke(inspect.command, flags).exception)
    assert not started
    file.save(Upgrade({"nvidia.com/gpu.deploy.dcgm": time.time() - LONGEST_SECONDS}))
    assert CliRunner().invoke(inspect.command, flags).exit_code == 0


def test_the_docs_list_exactly_the_checks():
    text = (Path(__file__).parents[2] / "docs/doctor.md").read_text()
    assert re.findall(r"^\| `([\w-]+)` \|", text.partition("## Checks")[2], re.M) == list(CHECKS)


def test_it_says_why_a_gpu_is_not_offered_to_virtual_machines(node):
    (config := node.folder / "config.yaml").write_text("gpus: [{vfio: true}]")
    control.add_iommu(node.sim)
    control.set_iommu_group(node.sim, 1, None)
    found = node.examine("--config", config)["vfio"]
    assert re.fullmatch("warning: gpu-0 .* vfio_pci, which is not loaded.*\nfailed: gpu-1 .* no IOMMU group.*\n", found)

    control.set_iommu_group(node.sim, 1, 21)
    for minor in 0, 1:
        control.set_vfio_at_boot(node.sim, minor)
    control.reboot(node.sim)
    control.unload_driver(node.sim)
    found = node.examine("--config", config)
    assert found["vfio"].count("ok: gpu-") == 2
    assert found["kernel-driver"].startswith("ok: every GPU is bound")
    assert found["gpus"].startswith("skipped: NVML cannot check gpu-0")
