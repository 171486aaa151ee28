"""dra-gpu as users run it: from the image, by the chart, under its own service account.

A test module gets the fixtures `chart` and `install_chart` with:

    pytest_plugins = ["tests.cluster.chart"]
"""

import contextlib
import copy
import json
import re

import pytest
import yaml

from tests.cluster.driver import Driver
from tests.cluster.image import REPOSITORY, ROOT, driver_image
from tests.cluster.namespace import POLL_SECONDS
from tests.cluster.node import SIMULATION_FOLDER, STATE_FOLDER, Node
from tests.waiting import wait_for

CHART = ROOT / "deploy/helm/dra-gpu"
RELEASE = NAMESPACE = "dra-gpu"
# The chart keeps its pods off a node that has this label with this value.
PAUSE_LABEL, PAUSED = "eks.amazonaws.com/compute-type", "fargate"


class Chart(Driver):
    """A Helm release with the methods of `Driver`. `gpus` is the simulator's folder, or None for the node's own.

    On several nodes `gpus` is a list of models, from which each node makes its own simulator. The methods that
    concern one pod then mean the first node's; `on` gives the same release as seen from another node.
    """

    def __init__(self, cluster, image, gpus, config=None, values=None):
        self.cluster, self.api, self.gpus = cluster, cluster.api, gpus
        self.node = cluster
        self.values = {
            "image": {"repository": REPOSITORY, "tag": image.tag, "pullPolicy": "Never"},
            "probes": {"readinessSeconds": 1},
        }
        if isinstance(gpus, str):
            self.values["simulation"] = {"gpus": gpus, "path": SIMULATION_FOLDER}
            self.gpus = cluster.path(SIMULATION_FOLDER)
        elif gpus:
            # The folder exists, so the models named here are not used.
            self.values["simulation"] = {"gpus": "h100:8", "path": str(gpus)}
        if config is not None:
            self.values["config"] = {"map": {"default": config}}
        self.values = merged(self.values, values or {})
        self._logs = []
        self._earlier_logs = set(self._kubelets_logs())  # kubelet removes an earlier test's logs late

    def on(self, node):
        """For `pod`, `gpus`, `exec`, `http_get`, `log`, `stop` and the like. `node` is one of the fixture `nodes`."""
        other = copy.copy(self)
        other.node, other.gpus = node.cluster, node.cluster.path(SIMULATION_FOLDER)
        return other

    def helm(self, *arguments, **options):
        return self.cluster.run("helm", *arguments, f"--namespace={NAMESPACE}", **options)

    def install(self, *flags, wait=True):
        """Install the release, or bring it in line with `values`. Helm's output is kept as `notes`."""
        self.pods()
        command = ("upgrade", "--install", RELEASE, CHART, "--create-namespace", "--values=-", *flags)
        self.notes = self.helm(*command, stdin=json.dumps(self.values)).stdout
        if wait:
            self.wait_ready()
        return self

    def upgrade(self, values, wait=True):
        self.values = merged(self.values, values)
        self.install(wait=wait)

    def roll(self, wait=True):
        """A rolling upgrade that changes nothing but the pod."""
        generation = self.api.get("daemonsets", RELEASE, NAMESPACE)["metadata"]["generation"]
        self.upgrade({"podAnnotations": {"test/generation": str(generation)}}, wait)

    def uninstall(self):
        self.pods()
        self.helm("uninstall", RELEASE, "--ignore-not-found")
        self.wait_gone()

    def wait_gone(self, **query):
        wait_for(lambda: not self.api.items("pods", NAMESPACE, **query), "the chart's pods to go", every=POLL_SECONDS)

    def write_config(self, config, name="default"):
        """Change the ConfigMap, and wait until the pod's copy has changed."""
        text = config if isinstance(config, str) else yaml.safe_dump(config)
        self.upgrade({"config": {"map": {name: text}}}, wait=False)

        def copied():
            # Kubelet refreshes a volume when its pod changes, and otherwise only once a minute.
            pod = self.pod()["metadata"]
            change = {"metadata": {"annotations": {"test/nudge": pod["resourceVersion"]}}}
            self.api.patch("pods", pod["name"], change, NAMESPACE)
            folder = self.node.path(f"/var/lib/kubelet/pods/{pod['uid']}/volumes/kubernetes.io~configmap/config")
            return (folder / name).exists() and (folder / name).read_bytes() == text.encode()

        wait_for(copied, "the config to reach the pod", every=0.5)

    def pods(self, component="driver"):
        """Those of every node, oldest first. The other component is "mps"."""
        self._keep_logs()
        pods = self.api.items("pods", NAMESPACE, labelSelector=f"app.kubernetes.io/component={component}")
        return sorted(pods, key=lambda pod: pod["metadata"]["creationTimestamp"])

    def pod(self, component="driver"):
        """The node's newest pod, once its container runs."""

        def running():
            here = [pod for pod in self.pods(component) if pod["spec"].get("nodeName") == self.node.node_name]
            pod = next(reversed(here), {})
            statuses = pod.get("status", {}).get("containerStatuses", [])
            return statuses and "running" in statuses[0]["state"] and pod["status"].get("podIP") and pod

        return wait_for(running, f"the {component} pod to run", every=POLL_SECONDS)

    def wait_ready(self):
        """Wait until each DaemonSet has a pod on each node, Ready and up to date, and nodes with GPUs have slices."""
        nodes = self.cluster.nodes

        def ready():
            pods, daemonsets = self.pods() + self.pods("mps"), self.api.items("daemonsets", NAMESPACE)
            for pod in pods:
                statuses = pod["status"].get("initContainerStatuses", []) + pod["status"].get("containerStatuses", [])
                waits = [status["state"].get("waiting", {}).get("reason") for status in statuses]
                assert "CrashLoopBackOff" not in waits, f"{pod['metadata']['name']} keeps failing:\n{self.log()}"
            settled = all(_is_rolled_out(daemonset, len(nodes)) for daemonset in daemonsets)
            settled = settled and len(pods) == len(daemonsets) * len(nodes) and all(map(is_ready, pods))
            return settled and (not self.gpus or all(Node(node).slices() for node in nodes))

        wait_for(ready, "the chart's pods to be ready", seconds=180, every=POLL_SECONDS)

    def start(self, wait=True):
        self._pause(None)
        if wait:
            self.wait_ready()
        return self

    def stop(self):
        """Take the chart's pods off the node with SIGTERM, until `start`."""
        self.pods()
        self._pause(PAUSED)
        self.wait_gone(fieldSelector=f"spec.nodeName={self.node.node_name}")

    def kill(self):
        """Like `stop`, but with SIGKILL."""
        pod = self.pod()
        self._signal(pod, "STOP")
        self._pause(PAUSED)
        self._signal(pod, "KILL")
        self.wait_gone(fieldSelector=f"spec.nodeName={self.node.node_name}")

    def restart(self, wait=True):
        """SIGKILL dra-gpu and replace its pod. The MPS pod stays."""
        pod = self.pod()
        self._signal(pod, "STOP")
        self.api.delete("pods", pod["metadata"]["name"], NAMESPACE)
        self._signal(pod, "KILL")
        if wait:
            self.wait_ready()

    @contextlib.contextmanager
    def frozen(self):
        pod = self.pod()
        self._signal(pod, "STOP")
        try:
            yield
        finally:
            self._signal(pod, "CONT")

    def exec(self, *command, check=True):
        return self.cluster.run_in_container(self.pod(), *command, check=check)

    def http_get(self, path):
        pod = self.pod()
        port = pod["spec"]["containers"][0]["ports"][0]["containerPort"]
        return self.cluster.http_get(port, path, pod["status"]["podIP"])

    def log(self):
        """The logs of every dra-gpu pod of the node so far, one after another."""
        self._keep_logs()
        raw = "".join(log.read_text(errors="replace") for log in self._logs if log.parents[1] == self.node.folder)
        # The runtime marks a line as Full, or as a Part of a longer one.
        return "".join(text + "\n" * (mark == "F") for mark, text in re.findall(r"^\S+ \S+ ([FP]) (.*)\n", raw, re.M))

    def remove(self):
        """Leave the cluster as it was, quickly."""
        self.helm("uninstall", RELEASE, "--ignore-not-found")
        self.api.delete("pods", None, NAMESPACE, gracePeriodSeconds="1")
        self.wait_gone()
        self.api.delete("events", None, NAMESPACE)
        for node in self.cluster.nodes:
            for shared_memory in node.path(STATE_FOLDER).glob("mps/daemons/*/shm"):
                on_node = f"{STATE_FOLDER}/mps/daemons/{shared_memory.parent.name}/shm"
                node.run("umount", "--lazy", on_node, check=False)

    def _kubelets_logs(self):
        pattern = f"{NAMESPACE}_*/driver/*.log"
        return {log: node for node in self.cluster.nodes for log in node.path("/var/log/pods").glob(pattern)}

    def _keep_logs(self):
        """Kubelet deletes a pod's log with the pod. A second link outlives that."""
        logs = self._kubelets_logs()
        for log in sorted(set(logs) - self._earlier_logs):
            kept = logs[log].folder / f"logs/{log.parts[-3].split('_')[1]}-{log.name}"
            if kept not in self._logs:
                with contextlib.suppress(FileNotFoundError, FileExistsError):
                    kept.hardlink_to(log)
                    self._logs.append(kept)

    def _pause(self, value):
        self.api.patch("nodes", self.node.node_name, {"metadata": {"labels": {PAUSE_LABEL: value}}})

    def _signal(self, pod, name):
        container = pod["status"]["containerStatuses"][0]["containerID"].removeprefix("containerd://")
        self.cluster.node_of(pod).run("runc", "--root=/run/containerd/runc/k8s.io", "kill", container, name)


def merged(base, changes):
    both = {key for key in changes if isinstance(base.get(key), dict) and isinstance(changes[key], dict)}
    return base | changes | {key: merged(base[key], changes[key]) for key in both}


def token_for(api, pod=None, account=RELEASE):
    """A token of the chart's service account, bound to the pod as kubelet would have it."""
    bound_to = pod and {"apiVersion": "v1", "kind": "Pod", "name": pod["metadata"]["name"]}
    request = {"apiVersion": "authentication.k8s.io/v1", "kind": "TokenRequest", "spec": {"boundObjectRef": bound_to}}
    reply = api.request("POST", f"/api/v1/namespaces/{NAMESPACE}/serviceaccounts/{account}/token", request)
    return json.loads(reply)["status"]["token"]


def is_ready(pod):
    conditions = {condition["type"]: condition["status"] for condition in pod["status"].get("conditions", [])}
    return conditions.get("Ready") == "True" and "deletionTimestamp" not in pod["metadata"]


def _is_rolled_out(daemonset, count):
    status, manual = daemonset["status"], daemonset["spec"]["updateStrategy"]["type"] == "OnDelete"
    seen = status.get("observedGeneration") == daemonset["metadata"]["generation"]
    return seen and status["numberReady"] == count and (manual or status.get("updatedNumberScheduled") == count)


@pytest.fixture(scope="session")
def image(can_run_clusters):
    return driver_image()


@pytest.fixture
def make_chart(cluster, image, make_gpus, empty_namespaces):
    """Describe a release without installing it. The arguments are those of `install_chart`."""
    charts = []

    def make(gpus="h100:8", config=None, values=None):
        cluster.import_image(image.archive)
        if isinstance(gpus, str) and len(cluster.nodes) == 1:
            gpus = make_gpus(gpus)
        charts.append(Chart(cluster, image, gpus, config, values))
        return charts[-1]

    yield make
    if charts and all(component.running for component in cluster.all_components().values()):
        paused = [node for node in map(Node, cluster.nodes) if PAUSE_LABEL in node.labels()]
        for node in paused:
            charts[-1].on(node).start(wait=False)
        # Kubelet backs off after a failed unprepare, so dra-gpu must be back before claim pods are deleted.
        if paused and any(claim["status"] for claim in cluster.api.items("resourceclaims")):
            charts[-1].wait_ready()
        empty_namespaces()
        charts[-1].remove()


@pytest.fixture
def install_chart(make_chart):
    """`gpus` is a list of models such as "h100:4,l4:2", a simulator's folder, or None for no simulation.

    `config` is dra-gpu's, as YAML text or its value. `values` are Helm's.
    """
    return lambda gpus="h100:8", config=None, values=None, wait=True: make_chart(gpus, config, values).install(
        wait=wait
    )


@pytest.fixture
def chart(install_chart):
    """The release, ready, on 8 simulated H100s with the default values."""
    return install_chart()
