"""Reports the processes on a GPU that their pod does not hold, and those of no pod. It ends none."""

from dra_gpu.core.gpu.pod_usage import Sample, Stray
from dra_gpu.core.kube.objects import Pod
from dra_gpu.core.kube.quantity import MIB
from dra_gpu.core.view import NodeView
from dra_gpu.core.wording import quoted
from dra_gpu.kube.events import EventRecorder
from dra_gpu.kube.objects import PodInformer

REASON = "StrayGPUProcess"
# A process that is ending, or whose pod the ledger has yet to name, is a stray for less than this.
LASTING_SECONDS = 9.0


class StrayReporter:
    def __init__(self, pods: PodInformer, events: EventRecorder) -> None:
        self._pods, self._events = pods, events
        self._since: dict[tuple[str, int], float] = {}  # by GPU and PID
        self._told: set[tuple[str, str]] = set()  # by GPU, and pod or program: one Event for all its processes

    def report(self, view: NodeView, sample: Sample, at: float) -> None:
        self._since = {(s.gpu_uuid, s.pid): self._since.get((s.gpu_uuid, s.pid), at) for s in sample.strays}
        lasting = {
            (stray.gpu_uuid, stray.origin.pod_uid or stray.origin.program): stray
            for stray in sample.strays
            if at - self._since[stray.gpu_uuid, stray.pid] >= LASTING_SECONDS
            if stray.gpu_uuid in view.numbers and not view.policy(stray.gpu_uuid).exclude
        }
        for key, stray in lasting.items():
            if key not in self._told:
                pod = self._pods.get(stray.origin.pod_uid or "")
                message = _message(stray, pod, f"gpu-{view.numbers[stray.gpu_uuid]}")
                self._events.report(REASON, message)
                if pod:
                    self._events.on_pod(pod, REASON, message)
        self._told = set(lasting)


def _message(stray: Stray, pod: Pod | None, device: str) -> str:
    origin = stray.origin
    uses = (
        f"uses {'an unknown amount' if stray.memory_bytes is None else f'{stray.memory_bytes // MIB} MiB'} of {device}"
    )
    if origin.ended:
        return (
            f"Process {stray.pid} has ended and still {uses}. A child of it probably keeps the GPU open; "
            "`fuser -v /dev/nvidia*` on the node finds it."
        )
    process = f"Process {stray.pid} ({quoted(origin.program)})"
    if origin.pod_uid is None:
        return (
            f"{process} belongs to no pod and {uses}, which pods may then lack. Stop it, or keep pods off the GPU "
            "with a rule that has `exclude`."
        )
    owner = f"{pod.namespace}/{pod.name}" if pod else f"with UID {origin.pod_uid}"
    return (
        f"{process} of the pod {owner} {uses} without holding that GPU or partition. A privileged container can do "
        "that, as can one that sets NVIDIA_VISIBLE_DEVICES under NVIDIA's runtime. Give the pod a claim, or delete it."
    )
