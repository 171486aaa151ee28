"""`enforce: cgroup`: tries a limit on each GPU, answers the hooks of starting containers, and keeps limits in place."""

import contextlib
import json
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import structlog

from dra_gpu.core.cdi.spec import cdi_device_name
from dra_gpu.core.errors import DraGpuError, InputError
from dra_gpu.core.gpu.bus import why_away
from dra_gpu.core.gpu.memory_limits import unfit_gpu
from dra_gpu.core.gpu.share_sizes import granted_bytes
from dra_gpu.core.kube.cgroups import pod_uid_of
from dra_gpu.core.kube.quantity import MIB
from dra_gpu.core.ledger.limited import is_limited
from dra_gpu.daemon.state import NodeSnapshot, NodeState
from dra_gpu.kube.events import EventRecorder
from dra_gpu.kube.objects import NodeInformer, PodInformer
from dra_gpu.node.files import disk_errors, read_bytes, replace_file
from dra_gpu.node.ledger.store import Ledger
from dra_gpu.node.limits.hook import LimitHook, Request
from dra_gpu.node.limits.limiter import Limiter
from dra_gpu.node.machine import Machine
from dra_gpu.reconcile import Clock, Notifier, WorkQueue

log = structlog.get_logger()

LOOK_SECONDS = 1.0  # for a request whose ring went to the other instance, or came before we were ready
# A reset by somebody else can pass unseen, and a container that had the GPU closed lives through it.
RESTORE_SECONDS = 5.0
# After a probe that succeeded and one that failed. Each container's own limit is confirmed in any case.
PROBE_SECONDS, RETRY_SECONDS = 300.0, 10.0


@dataclass
class MemoryLimits:
    """Both instances answer hooks. All calls to a GPU are jobs, so that a stuck one delays no other."""

    _state: NodeState
    _ledger: Ledger
    _node: NodeInformer
    _pods: PodInformer
    _machine: Machine
    _hook: LimitHook
    _limiter: Limiter
    _confirmed_file: Path
    _events: EventRecorder
    _jobs: WorkQueue
    _notifier: Notifier
    _clock: Clock
    _is_leader: Callable[[], bool]
    _probe_due: dict[str, tuple[object, float]] = field(default_factory=dict)  # what it was made under, and when next
    _restore_due: tuple[object, float] = (None, 0.0)
    _has_containers: bool = True  # until we have looked
    _saved: bytes | None = None

    def __post_init__(self) -> None:
        """Starts from this boot's last probes, so that a restart takes no share off offer."""
        with contextlib.suppress(DraGpuError, ValueError, TypeError, KeyError):
            self._saved = read_bytes(self._confirmed_file)
            self._state.limit_probes = dict.fromkeys(json.loads(self._saved or b"")[self._machine.boot_id()])

    def reconcile(self) -> float | None:
        if (snapshot := self._state.snapshot()) is None:
            return None
        view = snapshot.view
        wanted = {uuid for uuid, policy in view.policies.items() if policy.enforce_cgroup and not policy.exclude}
        is_used = wanted or any(map(is_limited, view.entries))
        if not (is_used or self._has_containers):
            return None
        self._restore_if_due(snapshot)
        if is_used:
            self._probe_where_due(snapshot, wanted)
            self._hook.listen(self._answer_hooks)
            self._answer_hooks()
            self._save_probes()
        return LOOK_SECONDS

    def _answer_hooks(self) -> None:
        """A hook waits while the ledger is rebuilt or the NVIDIA driver is away."""
        with contextlib.suppress(DraGpuError, OSError):
            if (snapshot := self._state.complete_snapshot()) and not snapshot.hardware.problem:
                for request in self._hook.requests():
                    job = partial(self._answer, request, snapshot)
                    self._jobs.submit("limit", request.name, job, LOOK_SECONDS, gpu=request.gpu_uuids[0])

    def _answer(self, request: Request, snapshot: NodeSnapshot) -> bool:
        problem, self._has_containers = None, True
        try:
            for uuid, size in self._sizes(request, snapshot).items():
                limit = self._limiter.add_share(uuid, request.cgroup, request.device, size)
                log.info(
                    "limited a container", holder=request.holder, gpu=uuid, cgroup=request.cgroup, mib=limit // MIB
                )
        except DraGpuError as error:
            problem = str(error)
            log.warning("a container cannot have its limit, so it does not start", cgroup=request.cgroup, error=problem)
            for uuid in request.gpu_uuids:
                self._probe_due.pop(uuid, None)
        self._hook.answer(request, problem)
        return True

    def _sizes(self, request: Request, snapshot: NodeSnapshot) -> dict[str, int]:
        """By GPU. They come from the ledger alone."""
        if _pod_uid(request.cgroup) is None or ".." in request.cgroup.split("/"):
            raise InputError(f"its process is in {request.cgroup}, which is no pod's cgroup. Use runc or crun.")
        entry = self._ledger.get(request.holder)
        grants = [
            grant
            for grant in (entry.grants if entry and entry.state != "reserved" else ())
            if entry and grant.sharing.cgroup and cdi_device_name(entry, grant) == request.device
        ]
        gpus = (gpu for gpu in snapshot.view.inventory.gpus if gpu.uuid in request.gpu_uuids)
        sizes = {gpu.uuid: size for gpu in gpus if (size := granted_bytes(grants, gpu))}
        if sizes.keys() != set(request.gpu_uuids):
            raise InputError(f"the ledger has no share for {request.device}. Create the pod again.")
        return sizes

    def _probe_where_due(self, snapshot: NodeSnapshot, wanted: set[str]) -> None:
        """A probe opens its GPU, so it spares those that somebody may be about to reset."""
        view, hardware, now = snapshot.view, snapshot.hardware, self._clock.monotonic()
        cordoned = (node := self._node.get()) is not None and node.cordoned
        spared = {fault.gpu_uuid for fault in hardware.faults} | {each.gpu for each in view.withdrawals}
        conditions = (hardware.epoch, view.inventory.driver_version)
        for gpu in hardware.inventory.gpus if hardware.inventory and not hardware.problem else ():
            if cordoned or gpu.uuid in spared or gpu.uuid not in wanted or unfit_gpu(gpu) or why_away(gpu):
                self._probe_due.pop(gpu.uuid, None)
            elif (due := self._probe_due.get(gpu.uuid)) is None or due[0] != conditions or now >= due[1]:
                self._jobs.submit("probe", gpu.uuid, partial(self._probe, gpu.uuid, *conditions), 0, gpu=gpu.uuid)

    def _probe(self, uuid: str, epoch: int, driver_version: str) -> bool:
        problem = self._limiter.probe(uuid, driver_version)
        pause = RETRY_SECONDS if problem else PROBE_SECONDS
        self._probe_due[uuid] = ((epoch, driver_version), self._clock.monotonic() + pause)
        if self._state.limit_probes.get(uuid, "") != problem:
            self._state.limit_probes[uuid] = problem
            self._notifier.notify()
        return True

    def _save_probes(self) -> None:
        confirmed = sorted(uuid for uuid, problem in self._state.limit_probes.copy().items() if problem is None)
        content = json.dumps({self._machine.boot_id(): confirmed}).encode()
        if content != self._saved and self._is_leader():
            with disk_errors("write", self._confirmed_file):
                replace_file(self._confirmed_file, content, durable=False)
            self._saved = content

    def _restore_if_due(self, snapshot: NodeSnapshot) -> None:
        hardware, now = snapshot.hardware, self._clock.monotonic()
        conditions = (hardware.epoch, hardware.faults, hardware.problem)
        if conditions == self._restore_due[0] and now < self._restore_due[1]:
            return
        self._restore_due = (conditions, now + RESTORE_SECONDS)
        uuids = self._limiter.gpus_with_containers()
        self._has_containers = bool(uuids)
        failed = {fault.gpu_uuid for fault in hardware.faults if fault.failed}  # it must stay closed for its reset
        for uuid in uuids - failed if self._is_leader() and not hardware.problem else ():
            self._jobs.submit("restore", uuid, partial(self._restore, uuid), 0, gpu=uuid)

    def _restore(self, uuid: str) -> bool:
        for cgroup, problem in self._limiter.restore(uuid).items():
            self._probe_due.pop(uuid, None)  # the cause may be the GPU's, whose shares must then go off offer
            if pod := self._pods.get(_pod_uid(cgroup) or ""):
                message = f"A container's limit on the memory of {uuid} may no longer hold. {problem}"
                self._events.on_pod(pod, "GPUMemoryLimitLost", message)
        return True


def _pod_uid(cgroup: str) -> str | None:
    return pod_uid_of(f"0::{cgroup}")
