"""The exporter, on simulated GPUs."""

import re
import threading
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

from dra_gpu.core.errors import TemporaryError
from dra_gpu.core.gpu.sharing import Mps, Sharing
from dra_gpu.core.gpu.users import users_of
from dra_gpu.core.kube.objects import pod_from
from dra_gpu.core.ledger.device_ref import DeviceRef, Partition, Share
from dra_gpu.core.ledger.entries import GrantedDevice, LedgerEntry
from dra_gpu.core.ledger.queue import Queue
from dra_gpu.core.view import NodeView
from dra_gpu.daemon.metrics import exporter
from dra_gpu.daemon.metrics.counters import Metrics
from dra_gpu.daemon.settings import Settings
from dra_gpu.daemon.watchdog.sampler import PodSampler
from dra_gpu.kubelet.checkpoint import Assignment, Checkpoint
from dra_gpu.node.gpu.hardware import Limits
from dra_gpu.sim import control
from tests.scrapes import MONITORING, Scrape
from tests.simulated_hardware import QUICK, Rig
from tests.unit.model.daemon import FakeClock
from tests.waiting import wait_for

PAGE = Path(__file__).parents[2] / "docs/monitoring.md"
WHOLE = DeviceRef("GPU-0")


def pod(name, *containers, init=(), claims=(), status=None):
    sources = [{"name": f"ref-{claim}", "resourceClaimName": claim} for claim in claims]
    spec = {"containers": containers, "initContainers": init, "resourceClaims": sources}
    return pod_from({"metadata": {"uid": name, "namespace": "ns", "name": name}, "spec": spec, "status": status or {}})


def using(name, claim, **request):
    return {"name": name, "resources": {"claims": [{"name": f"ref-{claim}", **request}]}}


def limited(name, **fields):
    return {"name": name, "resources": {"limits": {"nvidia.com/gpu": 1}}, **fields}


def claim(name, ref=WHOLE, request="gpu", state="active", admin=False):
    return LedgerEntry(name, "dra", state, (GrantedDevice("gpu-0", ref, request, admin),), "ns", name)


def answer(holder_id, pod_name, *refs, state="active"):
    grants = tuple(GrantedDevice("id", ref) for ref in refs or [WHOLE])
    return LedgerEntry(holder_id, "legacy", state, grants, "ns", pod_name, (pod_name,))


def users(entries, *pods, containers=None):
    found = users_of(entries, {each.uid: each for each in pods}, containers or {})
    return sorted((user.pod, user.container) for user in found)


def test_a_claim_is_used_by_the_containers_that_name_its_request():
    first = pod("a", using("all", "c"), using("other", "c", request="nic"), {"name": "log"}, claims=["c"])
    second = pod("b", using("one", "c", request="gpu"), claims=["c"])
    ended = pod("ended", using("all", "c"), claims=["c"], status={"phase": "Succeeded"})
    elsewhere = replace(pod("elsewhere", using("all", "c"), claims=["c"]), namespace="other")
    assert users([claim("c", request="gpu/big")], first, second, ended, elsewhere) == [("a", "all"), ("b", "one")]


def test_claims_that_kubernetes_made_are_traced_through_the_pods_status():
    made = {"resourceClaimStatuses": [{"name": "ref-t", "resourceClaimName": "a-t-x"}]}
    mapping = {"containerName": "old", "resourceName": "nvidia.com/gpu", "requestName": "container-1-request-0"}
    made["extendedResourceClaimStatus"] = {"resourceClaimName": "a-extended", "requestMappings": [mapping]}
    both = pod("a", using("new", "t"), limited("old"), status=made)
    assert users([claim("a-t-x")], both) == [("a", "new")]
    assert users([claim("a-extended", request="container-1-request-0")], both) == [("a", "old")]


def test_an_init_container_is_named_only_if_no_other_has_its_gpu():
    legacy = pod("a", limited("main"), init=[limited("setup")])
    answers = [answer("1", "a"), answer("2", "a")]
    assert users(answers, legacy, containers={"1": "setup", "2": "main"}) == [("a", "main")]
    assert users(answers[:1], legacy, containers={"1": "setup"}) == [("a", "setup")]
    sidecar = using("sidecar", "c") | {"restartPolicy": "Always"}
    newer = pod("b", using("main", "c"), init=[using("setup", "c"), sidecar], claims=["c"])
    assert users([claim("c")], newer) == [("b", "main"), ("b", "sidecar")]


def test_those_who_wait_or_look_on_are_no_users_but_those_who_linger_are():
    watcher = pod("a", using("main", "c"), claims=["c"])
    assert users([claim("c", admin=True), claim("c", state="reserved")], watcher) == []
    assert users([answer("1", "forced", state="releasing"), claim("c")]) == [("", ""), ("forced", "")]


class Node:
    """Real hardware, with as much of the daemon around it as the exporter reads."""

    def __init__(self, rig, name="node-1", **settings):
        self.rig, self.entries, self.assignments = rig, [], []
        self.settings, self.hardware, self.pods, self.clock = Settings(name, **settings), rig.hardware, {}, FakeClock()
        self.metrics = Metrics(self.clock)

    def exporter(self):
        state = SimpleNamespace(snapshot=self.snapshot, complete_snapshot=self.snapshot)
        checkpoint = SimpleNamespace(read=lambda: Checkpoint(tuple(self.assignments)))
        pods = SimpleNamespace(by_uid=self.pods)
        sampler = PodSampler(state, self.rig.hardware, pods, Path("/proc"), FakeClock())
        parts = (self.settings, self.metrics, state, self.hardware, pods, checkpoint, lambda: True, sampler)
        return exporter.Exporter(*parts, SimpleNamespace(for_scrape=lambda measurement: None))

    def snapshot(self):
        state, numbers = self.rig.hardware.state(), {uuid: minor for minor, uuid in enumerate(self.rig.uuids)}
        view = NodeView(state.inventory, numbers, {}, tuple(self.entries), state.faults)
        return SimpleNamespace(hardware=state, view=view, claims_view=view, queue=Queue())

    def hold(self, entry, its_pod):
        self.entries.append(entry)
        self.pods[its_pod.uid] = its_pod
        self.assignments.append(Assignment(its_pod.uid, "main", "nvidia.com/gpu", (), entry.id))

    def scrape(self):
        return Scrape(self.exporter().render().decode())


@pytest.fixture(scope="module")
def busy(tmp_path_factory):
    """GPU 0 is claimed, 1 is shared, 2 has two partitions and 3 is free. The last, 4, has failed."""
    rig = Rig(tmp_path_factory.mktemp("metrics")).create("h100:5")
    control.mig(rig.sim, 2, ["3g.40gb", "1g.10gb"])
    control.set_readings(rig.sim, 0, utilization=73, temperature=61, watts=350)
    control.add_process(rig.sim, 0, 4000, memory_mib=1234)
    rig.start(replace(QUICK, query=300))
    node, slot = Node(rig), lambda number: DeviceRef(rig.uuids[1], share=Share("replicas", 4, number))
    node.hold(claim("whole", DeviceRef(rig.uuids[0])), pod("train", using("main", "whole"), claims=["whole"]))
    node.hold(answer("1", "two-slots", slot(0), slot(1)), pod("two-slots", limited("main")))
    under_mps = (GrantedDevice("id", slot(2), sharing=Sharing(mps=Mps("replicas", 25, 1000))),)
    node.hold(replace(answer("2", "one-slot"), grants=under_mps), pod("one-slot", limited("main")))
    for instance in rig.gpu(2).mig.instances:
        name, partition = f"size-{instance.placement.size}", Partition(instance.profile_id, instance.placement)
        node.hold(claim(name, DeviceRef(rig.uuids[2], partition)), pod(name, using("main", name), claims=[name]))
        if instance.placement.size == 4:
            control.add_process(rig.sim, 2, 4001, memory_mib=2000, start=instance.placement.start)
    rig.hold(0, 1, 2)
    rig.until_watched(4)
    control.xid(rig.sim, 4, 79)
    rig.until_faults({4: {"xid", "gpu-lost"}})
    rig.until_watched(0, 1, 2, 3)  # by the process that has replaced the one which held GPU 4
    yield node
    rig.stop()


def test_readings_have_dcgm_exporters_names_units_and_labels(busy):
    scrape, gpu = busy.scrape(), busy.rig.gpu(0)
    expected = {"GPU_UTIL": 73, "GPU_TEMP": 61, "POWER_USAGE": 350, "FB_USED": 1234, "SM_CLOCK": 1980}
    assert {name: scrape.value(f"DCGM_FI_DEV_{name}", UUID=gpu.uuid) for name in expected} == expected
    assert scrape.find("DCGM_FI_DEV_GPU_UTIL", UUID=gpu.uuid)[0].labels == {
        "gpu": str(gpu.index),
        "UUID": gpu.uuid,
        "pci_bus_id": f"0000{gpu.pci_bus_id.upper()}",
        "device": f"nvidia{gpu.index}",
        "modelName": "NVIDIA H100 80GB HBM3",
        "Hostname": "node-1",
        "hostname": "node-1",
        "DCGM_FI_DRIVER_VERSION": busy.rig.hardware.state().inventory.driver_version,
        "namespace": "ns",
        "pod": "train",
        "container": "main",
        "dra_claim_name": "whole",
        "dra_claim_namespace": "ns",
        "dra_device_name": "gpu-0",
        "dra_driver_name": "gpu.nvidia.com",
        "dra_pool_name": "node-1",
    }
    assert scrape.types["DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION"] == "counter"
    assert scrape.value("DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION", UUID=gpu.uuid) > 0


def test_each_holder_of_a_gpu_share_or_partition_has_one_series(busy):
    scrape = busy.scrape()
    assert scrape.column("DCGM_FI_DEV_FB_USED", "pod", "container", "GPU_I_PROFILE") == [
        ("", "", None, 0),
        ("one-slot", "main", None, 0),
        ("size-1", "main", "1g.10gb", 0),
        ("size-4", "main", "3g.40gb", 2000),
        ("train", "main", None, 1234),
        ("two-slots", "main", None, 0),
    ]
    assert scrape.column("dra_gpu_held_idle", "pod", "device", "api") == [
        ("one-slot", "gpu-1", "legacy", 1),
        ("size-1", "gpu-2", "dra", 1),
        ("size-4", "gpu-2", "dra", 0),
        ("train", "gpu-0", "dra", 0),
        ("two-slots", "gpu-1", "legacy", 1),
    ]
    assert scrape.column("nvidia_dra_prepared_devices", "device_type") == [("gpu", 1), ("mig", 2)]
    assert scrape.value("dra_gpu_held_devices", api="legacy", device_type="share", state="active") == 3


def test_a_failed_gpu_shows_its_xid_and_no_stale_readings(busy):
    scrape, uuid = busy.scrape(), busy.rig.uuids[4]
    assert scrape.value("DCGM_FI_DEV_XID_ERRORS", UUID=uuid, err_code="79") == 79
    assert scrape.value("dra_gpu_xids_total", device="gpu-4", xid="79") == 1
    assert scrape.value("dra_gpu_fault", UUID=uuid, kind="xid", xid="79", failed="true") == 1
    assert [value for _, value in scrape.column("dra_gpu_healthy", "device")] == [1, 1, 1, 1, 0]
    assert not scrape.find("DCGM_FI_DEV_GPU_TEMP", UUID=uuid)


def test_the_page_lists_exactly_the_metrics_with_their_types_and_labels(busy):
    scrape = busy.scrape()
    rows = re.findall(r"^\| (`(?:DCGM_FI_DEV|nvidia_dra|dra_gpu)_.*?) \| (\w+) \|(.*)", PAGE.read_text(), re.M)
    listed = {name: (kind, rest) for names, kind, rest in rows for name in re.findall(r"`(\w+)`", names)}
    ours = {name: kind for name, kind in scrape.types.items() if not name.startswith("process_")}
    assert {name: kind for name, (kind, _) in listed.items()} == ours
    for name, (kind, rest) in listed.items():
        samples = scrape.find(name + "_count" * (kind == "histogram"))
        labels = {label for sample in samples for label in sample.labels}
        assert samples, name
        if name.startswith("DCGM"):
            assert all(f"`{label}`" in PAGE.read_text() for label in labels)
        else:
            assert labels == set(re.findall(r"`(\w+)`", rest.partition("|")[0])), name


def test_the_page_lists_exactly_the_alerts():
    rules = yaml.safe_load((MONITORING / "alerts.yaml").read_text())["groups"][0]["rules"]
    listed = re.findall(r"^\| (GPU\w+) \| (\w+) \|", PAGE.read_text(), re.M)
    assert listed == [(rule["alert"], rule["labels"]["severity"]) for rule in rules]


def test_label_values_stay_text(busy):
    name = 'a"b\\c\n# TYPE DCGM_x_total counter'
    scrape = Node(busy.rig, name).scrape()
    assert {sample.labels["Hostname"] for sample in scrape.find("DCGM_FI_DEV_GPU_TEMP")} == {name}


def test_switched_off_it_leaves_nvml_alone(busy):
    node = Node(busy.rig, gpu_metrics=False)
    node.hardware = SimpleNamespace(xid_counts=busy.rig.hardware.xid_counts)
    scrape = node.scrape()
    assert "DCGM" not in scrape.text and len(scrape.find("dra_gpu_healthy")) == 5


def test_scrapes_at_the_same_time_share_one_reading(busy, monkeypatch):
    monkeypatch.setattr(exporter, "REUSE_SECONDS", 600)
    node, asked = Node(busy.rig), []
    node.hardware = SimpleNamespace(xid_counts=dict, readings=lambda: asked.append(1) or {})
    render = node.exporter().render
    threads = [threading.Thread(target=render) for _ in range(8)]
    for step in threading.Thread.start, threading.Thread.join:
        for thread in threads:
            step(thread)
    assert asked == [1]


def test_nvidias_series_count_claims_only_and_time_successes_only(busy):
    node = Node(busy.rig)
    for operation in "prepare", "allocate":
        with node.metrics.request(operation):
            in_flight = node.scrape().column("nvidia_dra_requests_inflight", "operation")
            assert in_flight == [("prepare", operation == "prepare"), ("unprepare", 0)]
        with pytest.raises(TemporaryError), node.metrics.request(operation):
            raise TemporaryError("busy")
    scrape = node.scrape()
    for name in "nvidia_dra_requests_total", "nvidia_dra_request_duration_seconds_count":
        assert scrape.column(name, "operation") == [("prepare", 1), ("unprepare", 0)]
    assert scrape.value("nvidia_dra_node_prepare_errors_total", error_type="prepare_devices") == 1
    assert scrape.value("dra_gpu_allocations_total") == scrape.value("dra_gpu_allocation_errors_total") == 1
    for seconds in 0.4, 20:
        node.clock.monotonic = iter([0, seconds]).__next__
        with node.metrics.request("unprepare"):
            pass
    buckets = node.scrape().find("nvidia_dra_request_duration_seconds_bucket", operation="unprepare")
    assert " ".join(f"{bucket.labels['le']}:{bucket.value:g}" for bucket in buckets) == (
        "0.05:0 0.1:0 0.2:0 0.4:1 0.8:1 1.6:1 3.2:1 6.4:1 12.8:1 +Inf:2"
    )


def test_a_stuck_gpu_costs_only_its_own_series(tmp_path, monkeypatch):
    # The call is never given up on, so a scrape that waited for it would never end.
    monkeypatch.setattr("dra_gpu.node.gpu.hardware.SCRAPE_SHARE", 0.5 / 3600)
    rig = Rig(tmp_path).create("l4:2")
    try:
        rig.start(Limits(query=3600, change=3600, poll=0.05))
        rig.until_watched(0, 1)
        control.hang(rig.sim, call="nvmlDeviceGetPowerUsage", gpu=0)
        found = wait_for(lambda: Node(rig).scrape().find("DCGM_FI_DEV_POWER_USAGE"))
        assert [sample.labels["UUID"] for sample in found] == [rig.uuids[1]]
    finally:
        rig.stop()
