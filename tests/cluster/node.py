"""What the cluster shows of a node, and how the nodes are put back after a test."""

import contextlib
import shutil

from dra_gpu import DRIVER_NAME
from dra_gpu.core.kube.conditions import REASONS
from dra_gpu.core.kube.quantity import parse_count
from dra_gpu.core.layouts.progress import ANSWERED_ANNOTATION, ORDER_LABEL, STATE_LABEL
from dra_gpu.kube.client import STRATEGIC_PATCH
from dra_gpu.kubelet.checkpoint import CheckpointReader
from tests.cluster.namespace import POLL_SECONDS
from tests.waiting import wait_for

STATE_FOLDER = f"/var/lib/kubelet/plugins/{DRIVER_NAME}"
# The chart's default, which each node has for itself.
SIMULATION_FOLDER = "/var/lib/dra-gpu-simulation"


class Node:
    """`cluster` stands for its first node, or is another of `cluster.nodes`."""

    def __init__(self, cluster):
        self.cluster, self.api, self.name = cluster, cluster.api, cluster.node_name
        self.cdi_folder = cluster.path("/var/run/cdi")
        self.state_folder = cluster.path(STATE_FOLDER)

    def get(self):
        return self.api.get("nodes", self.name)

    def labels(self):
        return self.get()["metadata"]["labels"]

    @contextlib.contextmanager
    def cordoned(self):
        """As for a reset: on the default NVIDIA driver, other pods' GPUs keep every GPU open otherwise."""
        self.api.patch("nodes", self.name, {"spec": {"unschedulable": True}})
        try:
            yield
        finally:
            self.api.patch("nodes", self.name, {"spec": {"unschedulable": False}})

    def ask_for_layout(self, name):
        self.api.patch("nodes", self.name, {"metadata": {"labels": {ORDER_LABEL: name}}})

    def wait_layout(self, name, state):
        def answer():
            metadata = self.get()["metadata"]
            return metadata["annotations"].get(ANSWERED_ANNOTATION), metadata["labels"].get(STATE_LABEL)

        wait_for(lambda: answer() == (name, state), f"{state} for the layout {name}", every=0.2)

    def allocatable(self, resource="nvidia.com/gpu"):
        return parse_count(self.get()["status"]["allocatable"].get(resource, "0"))

    def capacity(self, resource="nvidia.com/gpu"):
        return parse_count(self.get()["status"]["capacity"].get(resource, "0"))

    def wait_allocatable(self, count, resource="nvidia.com/gpu"):
        wait_for(lambda: self.allocatable(resource) == count, f"{count} of {resource}", every=POLL_SECONDS)

    def slices(self):
        return self.api.items("resourceslices", fieldSelector=f"spec.nodeName={self.name},spec.driver={DRIVER_NAME}")

    def devices(self):
        """The published devices by name, in the shape of v1."""
        listed = [device for each in self.slices() for device in each["spec"].get("devices") or []]
        return {device["name"]: device.get("basic", device) for device in listed}

    def offered(self):
        """Those that a claim can get or has. Where the cluster has taints, a withdrawn device stays published."""
        return {name: device for name, device in self.devices().items() if not device.get("taints")}

    def events(self):
        about = f"involvedObject.kind=Node,involvedObject.name={self.name}"
        events = self.api.items("events", "default", fieldSelector=about)
        return [f"{event.get('reason')}: {event.get('message')}" for event in events]

    def wait_event(self, *texts):
        def seen():
            return next((event for event in self.events() if all(text in event for text in texts)), None)

        return wait_for(seen, f"an event about the node with {texts}", every=0.3)

    def cdi_specs(self):
        return sorted(path for path in self.cdi_folder.glob("*") if path.suffix in (".json", ".yaml"))

    def ledger_entries(self):
        """The files of the ledger's entries."""
        return sorted(self.state_folder.glob("ledger/*.holder"))

    def reset(self):
        """On the first node: remove what dra-gpu, now stopped, or a test has left on any and in the API server."""
        for resource in "resourceslices", "deviceclasses", "devicetaintrules":
            if self.api.serves(resource):
                self.api.delete(resource, None)
        fake_nodes = ",".join(f"metadata.name!={node.node_name}" for node in self.cluster.nodes)
        self.api.delete("nodes", None, fieldSelector=fake_nodes)
        self.api.delete("events", None, "default")
        for node in self.cluster.nodes:
            Node(node).clean()

    def wait_legacy_pods_removed(self):
        """Kubelet's checkpoint outlasts them, so the next dra-gpu would adopt each that still has a folder."""
        kubelet = self.cluster.path("/var/lib/kubelet")
        uids = {each.pod_uid for each in CheckpointReader(kubelet / "device-plugins").read().assignments}
        folders = [kubelet / "pods" / uid for uid in uids]
        wait_for(lambda: not any(folder.exists() for folder in folders), f"kubelet to remove the pods {uids}")

    def clean(self):
        self.wait_legacy_pods_removed()
        for folder in self.cdi_folder, self.state_folder, self.cluster.path(SIMULATION_FOLDER):
            shutil.rmtree(folder, ignore_errors=True)
        for folder in "plugins_registry", "device-plugins":
            for socket in self.cluster.path(f"/var/lib/kubelet/{folder}").glob("*.sock"):
                if socket.name != "kubelet.sock":
                    socket.unlink(missing_ok=True)
        node = self.get()
        added = {
            part: {key: None for key in node["metadata"].get(part, {}) if "kubernetes.io/" not in key}
            for part in ("labels", "annotations")
        }
        self.api.patch("nodes", self.name, {"metadata": added, "spec": {"taints": None, "unschedulable": None}})
        # Kubelet would take up to 10 s to say so, and the next test would see the last one's count.
        none_left = {key: "0" for key in node["status"]["allocatable"] if key.startswith("nvidia.com/")}
        self.api.patch("nodes/status", self.name, {"status": {"allocatable": none_left}})
        if self.conditions():
            self.patch_conditions(self.api, [{"type": kind, "$patch": "delete"} for kind in REASONS])

    def conditions(self):
        """dra-gpu's own, by type."""
        return {each["type"]: each for each in self.get()["status"]["conditions"] if each["type"] in REASONS}

    def patch_conditions(self, api, conditions):
        api.request(
            "PATCH", f"/api/v1/nodes/{self.name}/status", {"status": {"conditions": conditions}}, STRATEGIC_PATCH
        )
