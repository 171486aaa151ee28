"""The API server, this node's Node, and the cluster's feature gates."""

import os
from http import HTTPStatus

from dra_gpu.core.cdi.runtimes import parse_version
from dra_gpu.core.errors import DraGpuError, InputError
from dra_gpu.core.kube.driver_upgrade import upgrade_labels
from dra_gpu.doctor.facts import NodeFacts
from dra_gpu.doctor.findings import Outcome, Outcomes, failed, ok, skipped, warning
from dra_gpu.kube.client import ApiError

DEADLOCKING_KUBELETS = ((1, 34, 0), (1, 34, 1))


def node(facts: NodeFacts) -> Outcomes:
    found, name = facts.node, facts.settings.node_name
    if isinstance(found, ApiError) and found.status == HTTPStatus.NOT_FOUND:
        outcome = failed if facts.node_is_named else skipped
        yield outcome(f"the cluster has no Node named {name}. Take --node-name from `kubectl get nodes`.")
    elif isinstance(found, DraGpuError):
        yield _api_failure(facts, found)
    else:
        version = found.kubelet_version
        if deadlocks := parse_version(version) in DEADLOCKING_KUBELETS:
            yield warning(f"kubelet {version} can deadlock after 30 minutes without a claim. Upgrade it.")
        if not found.ready:
            yield failed(f"{name} is not ready, so it gets no new pods. See `kubectl describe node {name}`.")
        if labels := upgrade_labels(found):
            yield warning(
                f"the labels {', '.join(labels)} say that the GPU Operator is replacing the NVIDIA driver. If that "
                "lasts, read the log of k8s-driver-manager in this node's driver pod."
            )
        if found.cordoned:
            yield warning(
                f"{name} is cordoned, so it gets no new pods. Run `kubectl uncordon {name}` when it is ready."
            )
        elif found.ready and not deadlocks and not labels:
            yield ok(f"the API server knows {name}, whose kubelet is {version}.")


def feature_gates(facts: NodeFacts) -> Outcomes:
    features = facts.features
    if features is facts.node:
        yield skipped("it needs the API server.")
    elif isinstance(features, DraGpuError):
        yield _api_failure(facts, features)
    else:
        gates = {
            "DRADeviceTaints": features.taints,
            "DRAPartitionableDevices": features.counters != "none",
            "DRAConsumableCapacity": features.consumable_capacity,
        }
        states = ", ".join(f"{gate} {'on' if on else 'off'}" for gate, on in gates.items())
        yield ok(f"resource.k8s.io/{features.api_version} is served, with {states}.")


def _api_failure(facts: NodeFacts, error: DraGpuError) -> Outcome:
    """Skipped, not failed, if the default kubeconfig may be stale, or if the user has fewer rights than dra-gpu."""
    is_explicit = facts.settings.kubeconfig is not None or "KUBERNETES_SERVICE_HOST" in os.environ
    is_forbidden = isinstance(error, ApiError) and error.status == HTTPStatus.FORBIDDEN
    if is_forbidden or (isinstance(error, ApiError | InputError) and not is_explicit):
        return skipped(str(error))
    return failed(str(error))
