"""Works around a race in Kubernetes itself.

In a burst, the API server may refuse kubelet a claim whose pod it has only just bound. Kubelet then waits a minute
or more, without calling any driver, unless the pod changes. Other failures are left to show.
"""

import contextlib
import threading

from dra_gpu.sim.cluster.api import UNREACHABLE, Api, Object

ANNOTATION = "sim.dra-gpu/retry"
REASON = "FailedPrepareDynamicResources"
REFUSAL = "no relationship found between node"


def is_refused_claim(event: Object) -> bool:
    return (
        event.get("reason") == REASON
        and REFUSAL in event.get("message", "")
        and event["involvedObject"].get("kind") == "Pod"
    )


def annotate_refused_pods(api: Api, stopped: threading.Event) -> None:
    while not stopped.is_set():
        with contextlib.suppress(*UNREACHABLE):
            for change, event in api.watch("events", fieldSelector=f"reason={REASON}"):
                if change in ("ADDED", "MODIFIED") and is_refused_claim(event):
                    _annotate(api, event)
        stopped.wait(1)


def _annotate(api: Api, event: Object) -> None:
    pod = event["involvedObject"]
    # Seeing an event again changes nothing, and the UID keeps the change from a later pod of the same name.
    occurrence = f"{event['metadata']['name']}/{event.get('count', 1)}"
    change = {"metadata": {"uid": pod.get("uid"), "annotations": {ANNOTATION: occurrence}}}
    with contextlib.suppress(*UNREACHABLE):
        api.patch("pods", pod["name"], change, pod["namespace"])
