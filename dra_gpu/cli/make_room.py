"""`dra-gpu make-room`."""

import math
import signal
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import click

from dra_gpu.cli.kubectl_options import complete_names, rare_collections
from dra_gpu.cli.order_options import DURATION, cluster_options, say
from dra_gpu.core.errors import DraGpuError, InputError, TemporaryError
from dra_gpu.explain.room.plan import Plan
from dra_gpu.explain.room.planner import NoPlan, Planner
from dra_gpu.explain.room.verdict import by_priority, plan_for, refusal, why_not_waiting
from dra_gpu.explain.room.what_if import WhatIf
from dra_gpu.explain.snapshot import Json, Snapshot, key_of
from dra_gpu.kube.client import Client
from dra_gpu.kube.room.hold import require_no_other_run
from dra_gpu.kube.room.run import Run
from dra_gpu.kube.snapshot_reader import SnapshotReader

NOTHING_CHANGED = "Nothing was changed. Add --apply to carry this out."


@click.command("make-room")
@click.argument("name", metavar="[POD]", required=False, shell_complete=complete_names("Pod"))
@click.option("-n", "--namespace", shell_complete=complete_names("Namespace"), help="The pod's namespace.")
@click.option("--pending", is_flag=True, help="Go over the pending pods of all namespaces, or of -n, by priority.")
@click.option("--apply", is_flag=True, help="Carry out the plan, and wait until the pod runs.")
@click.option("--max-evictions", type=click.IntRange(min=0), help="Evict at most so many pods in all.")
@click.option("--timeout", type=DURATION, default="10m", show_default=True, help="For each pod. 0 never gives up.")
@cluster_options
def command(
    connect: Callable[[], Client],
    name: str | None,
    namespace: str | None,
    pending: bool,
    apply: bool,
    max_evictions: int | None,
    timeout: float,
) -> None:
    """Work out which pods must move or be preempted so that a pending pod gets its GPUs.

    Without --apply, nothing is changed. Evictions use your own rights and respect disruption budgets.

    The exit status is 0 if there is a plan or the pod needs none, 2 if the pod runs or something other than GPUs
    blocks it, and otherwise 1. With --pending, a pod without a plan is no failure. A plan is never carried out in part
    to stay within --max-evictions.

    For a plan you need list on Nodes, pods, PodDisruptionBudgets, Jobs and the kinds of resource.k8s.io, and get on
    pods and on the volumes of those that may move. For --apply you also need get and patch on Nodes and
    ResourceClaims, create on pods/eviction, and patch on resourceclaims/status (from Kubernetes 1.36 on
    resourceclaims/binding too) or, for a pod that asks for nvidia.com/gpu, on pods/status.
    """
    if (name is None) != pending:
        raise click.UsageError("Name a pod or give --pending, but not both.")
    reader = SnapshotReader(client := connect())
    if name is None:
        pods = by_priority(reader.pending_pods(namespace))
    else:
        pods = [reader.pod(namespace or client.namespace, name.removeprefix("pod/"))]
        if why := why_not_waiting(pods[0]):
            raise InputError(refusal(pods[0], NoPlan("not-gpu", [why])))
    maker = RoomMaker(
        client, reader, pods, apply, timeout or math.inf, math.inf if max_evictions is None else max_evictions
    )
    previous = signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))  # so that the GPUs are released
    try:
        with rare_collections():
            maker.for_all() if pending else maker.for_one()
    finally:
        signal.signal(signal.SIGTERM, previous)


@dataclass
class RoomMaker:
    _client: Client
    _reader: SnapshotReader
    _pods: Sequence[Json]
    _apply: bool
    _seconds: float
    _evictions_left: float
    _known: tuple[Planner, Snapshot] | None = None  # until a run changes the cluster
    _last_run: Run | None = None
    _has_planned: bool = False

    def for_one(self) -> None:
        found = self._attempt(pod := self._pods[0])
        if found and found.kind != "needless":
            raise (InputError if found.kind == "not-gpu" else TemporaryError)(refusal(pod, found))
        _say_all(refusal(pod, found) if found else "" if self._apply else NOTHING_CHANGED)

    def for_all(self) -> None:
        """A pod without a plan is no failure here, because a full cluster always has some."""
        failures = 0
        if self._pods:
            self._cluster()  # a missing right ends the whole command
        for pod in self._pods:
            try:
                if found := self._attempt(pod):
                    _say_all(refusal(pod, found))
            except DraGpuError as error:
                failures += 1
                _say_all(f"pod {'/'.join(key_of(pod)[1:])}: {error}")
        if failures:
            raise TemporaryError(f"room could not be made as planned for {failures} of the pods.")
        if not self._pods:
            say("No pod is waiting for the scheduler to find it a GPU.")
        elif self._has_planned and not self._apply:
            say(NOTHING_CHANGED)

    def _cluster(self) -> tuple[Planner, Snapshot]:
        if self._known is None:
            if self._last_run:
                self._last_run.hold.wait_until_offered()
            snapshot = self._reader.for_room(self._pods)
            self._known = Planner(WhatIf(snapshot)), snapshot
        return self._known

    def _attempt(self, pod: Json) -> NoPlan | None:
        planner, snapshot = self._cluster()
        if (current := snapshot.pods_by_uid.get(uid := pod["metadata"]["uid"])) is None:
            return NoPlan("not-gpu", ["It has ended or been deleted meanwhile."])
        require_no_other_run(snapshot.all("Node"), uid, time.time())
        found = plan_for(planner, snapshot, current, self._evictions_left)
        if isinstance(found, NoPlan):
            return found
        self._has_planned = True
        _say_all("\n".join(found.lines()))
        if self._apply:
            self._carry_out(found)
        else:
            planner.assume(found)
            self._evictions_left -= found.evictions
        return None

    def _carry_out(self, plan: Plan) -> None:
        run = Run(self._client, self._reader, plan, self._evictions_left, say, time)
        self._known, self._last_run = None, run
        try:
            run.apply(self._seconds)
        finally:
            self._evictions_left -= len(run.evicted)


def _say_all(text: str) -> None:
    for line in text.splitlines():
        say(line)
