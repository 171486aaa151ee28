"""Pods of every kind, which come and go in every way."""

import contextlib
import itertools
import json
import time
from collections import Counter, defaultdict
from dataclasses import dataclass

from dra_gpu.sim.cluster.api import UNREACHABLE
from tests.cluster.chaos.waits import Waits
from tests.cluster.manifests import MIG, SHARE, job, legacy_pod, opaque, pod, request, template

AT_ONCE = 16
LABEL = "chaos"
CANCEL_SECONDS, STATIC_SECONDS = 5, 15
REFUSALS = ("UnexpectedAdmissionError", "OutOfnvidia.com/gpu")
# Only there to end a run that has failed.
STUCK_SECONDS = 420


def _partition(profile):
    return request(device_class=MIG, where=f"device.attributes['gpu.nvidia.com'].profile == '{profile}'")


LONG_SLICES = {
    "apiVersion": "resource.nvidia.com/v1beta1",
    "kind": "GpuConfig",
    "sharing": {"strategy": "TimeSlicing", "timeSlicingConfig": {"interval": "Long"}},
}
TEMPLATES = [
    template("gpu"),
    template("gpus", request(count=2)),
    template("sliced", config=[opaque(LONG_SLICES)]),
    template("small", _partition("1g.10gb")),
    template("large", _partition("3g.40gb")),
    template("share", request(device_class=SHARE)),
]
# What a pod of each type must find in its container, and how common the type is.
POD_TYPES = {
    "gpu": ("whole", 1, 12),
    "gpus": ("whole", 2, 5),
    "sliced": ("whole", 1, 5),
    "small": ("mig", 1, 22),
    "large": ("mig", 1, 8),
    "share": ("share", 1, 22),
    "legacy": ("whole", 1, 25),
    "legacies": ("whole", 2, 5),
    "both": ("whole", 2, 2),
}
WITH_LEGACY_REQUEST = ("legacy", "legacies", "both")
ENDINGS = {"finishes": 70, "deleted": 12, "force-deleted": 12, "cancelled": 6}
# job: dra-gpu may delete it before it starts. last-try: of a Job that allows no failure. low: may be preempted.
# urgent: goes first, and preempts nobody. unlisted: a static pod whose mirror pod the API server refuses.
ROLES = {"bare": 62, "job": 14, "last-try": 5, "low": 6, "urgent": 5, "gang": 3, "static": 3, "unlisted": 2}
JOBS, STATIC = ("job", "last-try"), ("static", "unlisted")
PRIORITIES = {"low": {"value": -10}, "urgent": {"value": 10, "preemptionPolicy": "Never"}}


@dataclass
class ChurnPod:
    """A Job's pods count as one."""

    pod_type: str
    role: str
    ending: str
    created_at: float
    gang: str = ""
    is_deleting: bool = False  # by us, although the request may have failed
    is_deleted: bool = False


class Churn:
    def __init__(self, namespace, verifier, random):
        self._namespace, self._verifier, self._random = namespace, verifier, random
        self._numbers, self.waits = itertools.count(), Waits(namespace, verifier)
        self._first_roles = random.sample(list(ROLES), len(ROLES))  # so that a short run has them all
        self.pods, self.refused, self.given_up, self.remaining = {}, set(), set(), 0
        self.lost = {}  # the pods that somebody else deleted, and when
        self._moved_at, self._last_seen = time.monotonic(), None
        namespace.create(TEMPLATES)
        for role, fields in PRIORITIES.items():
            if not namespace.api.find("priorityclasses", f"chaos-{role}"):
                kind = {"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass"}
                namespace.api.create(kind | {"metadata": {"name": f"chaos-{role}"}} | fields)

    @property
    def ran(self):
        """How many pods of each type have had their devices."""
        return Counter(self.pods[name].pod_type for name in list(self._verifier.started_at) if name in self.pods)

    def manifest(self, name, pod_type, life, restart="OnFailure", **behaviour):
        kind, count, _ = POD_TYPES[pod_type]
        # With Never, Kubernetes fails or strands a pod whose start is cut short. The host's network saves CPU.
        options = {"restartPolicy": restart, "hostNetwork": True, "terminationGracePeriodSeconds": 3}
        if pod_type == "both":
            bare = legacy_pod(name, templates=["gpu"], **options)
        elif "legac" in pod_type:
            bare = legacy_pod(name, count, **options)
        else:
            bare = pod(name, templates=[pod_type], **options)
        return self._verifier.watch(bare, kind, count, life, **behaviour)

    def step(self, keep_going, faults):
        self._verifier.read()  # also while the API server is down, because starts are dated by when they are read
        with contextlib.suppress(*UNREACHABLE):
            found = defaultdict(list)
            for each in self._namespace.items("pods", labelSelector=LABEL):
                found[each["metadata"]["labels"][LABEL]].append(each)
            self._verifier.read()
            staying = [name for name, tracked in self.pods.items() if not tracked.is_deleted]
            seen = {*staying, *found}
            self.remaining = len(seen)
            self.given_up |= self.waits.judge(found, faults.is_nudge_due(), faults.uptime())
            for name in staying:
                self._advance(name, found[name])
            for _ in range(AT_ONCE - len(staying) if keep_going else 0):
                self._add()
            if seen != self._last_seen:
                self._moved_at, self._last_seen = time.monotonic(), seen
        assert time.monotonic() - self._moved_at < STUCK_SECONDS, f"these pods are stuck: {self._last_seen}"

    def disturbed(self):
        """The pods with a run that ended early. A pod may run twice: a killed containerd forgets an exit status."""
        return [
            name
            for name, tracked in self.pods.items()
            if self._verifier.reported[name, "started"] > self._runs_accounted_for(name)
            if not (tracked.role == "low" and name in self.lost)
        ]

    def wrongly_deleted(self, faults):
        """A Job that allows no failure deletes its own pod if a fault makes kubelet restart the container."""
        return [
            name
            for name, at in self.lost.items()
            if (tracked := self.pods[name]).role != "low"
            if not (tracked.role == "last-try" and faults.cut_short(tracked.created_at, at))
        ]

    def never_ran(self):
        """Kubelet refuses a legacy pod for good if the shim is not registered just then. All others must run."""
        expected = {name for name, tracked in self.pods.items() if tracked.ending != "cancelled"}
        return sorted(expected - self.refused - self.given_up - self.lost.keys() - self._verifier.started_at.keys())

    def remove_static_pods(self):
        for name in self.pods:
            self._static_file(name).unlink(missing_ok=True)

    def _runs_accounted_for(self, name):
        """A Job that deletes its own pod stops the run that kubelet has just begun. `wrongly_deleted` judges that."""
        tracked, reported = self.pods[name], self._verifier.reported
        if tracked.ending != "finishes":
            return 1
        is_stopped_by_job = tracked.role == "last-try" and name in self.lost and reported[name, "stopped"] > 0
        return reported[name, "finished"] + is_stopped_by_job

    def _choose(self, weights):
        return self._random.choices(list(weights), list(weights.values()))[0]

    def _add(self):
        role = self._first_roles.pop() if self._first_roles else self._choose(ROLES)
        pod_type = self._choose({name: weight for name, (_, _, weight) in POD_TYPES.items()})
        ending, life = self._choose(ENDINGS), round(self._random.uniform(0.2, 2), 1)
        if role in (*STATIC, "low"):
            self._create("legacy", role, "finishes" if role == "low" else "deleted", 3 * life)
        elif role == "gang":
            # Two gangs could deadlock each other under any driver, and so could workers of different APIs.
            if all(tracked.is_deleted for tracked in self.pods.values() if tracked.gang):
                gang = f"gang-{next(self._numbers)}"
                for _ in range(2):
                    self._create("legacy" if "legac" in pod_type else "gpu", role, "finishes", life, gang)
        elif role in JOBS or pod_type == "both":  # which needs a replacement if it is given one GPU twice
            self._create(pod_type, "job" if pod_type == "both" else role, "finishes", life)
        else:
            self._create(pod_type, role, ending, life)

    def _create(self, pod_type, role, ending, life, gang=""):
        name = f"{role}-{pod_type}-{next(self._numbers)}"
        life, stubborn = life if ending == "finishes" else 3600, ending == "force-deleted"
        manifest = self.manifest(name, pod_type, life, stubborn=stubborn, gang=gang)
        manifest["metadata"]["labels"] = {LABEL: name}
        if role in PRIORITIES:
            manifest["spec"]["priorityClassName"] = f"chaos-{role}"
        if role in JOBS:
            manifest = job(manifest, backoffLimit=100 if role == "job" else 0)
            manifest["spec"]["template"]["metadata"] = {"labels": {LABEL: name}}
        self.pods[name] = ChurnPod(pod_type, role, "cancelled", time.monotonic(), gang)  # the reply may be lost
        self.remaining += 1
        if role in STATIC:
            manifest["metadata"]["namespace"] = self._namespace.name if role == "static" else "absent"
            draft = self._static_file(".draft")
            draft.write_text(json.dumps(manifest))
            draft.replace(self._static_file(name))
        else:
            self._namespace.create(manifest)
        self.pods[name].ending = ending

    def _static_file(self, name):
        return self._namespace.cluster.folder / "static-pods" / f"{name}.json"

    def _advance(self, name, pods):
        tracked, now, started_at = self.pods[name], time.monotonic(), self._verifier.started_at
        staying = [each for each in pods if "deletionTimestamp" not in each["metadata"]]
        if any(each["status"].get("reason") in REFUSALS for each in pods) and tracked.pod_type in WITH_LEGACY_REQUEST:
            self.refused.add(name)
        if tracked.role in STATIC:
            # Kubelet makes no mirror pod for a static pod that it refuses.
            if not pods and name not in started_at and now - tracked.created_at > STATIC_SECONDS:
                self.refused.add(name)
        elif not (staying or tracked.is_deleting or tracked.ending == "cancelled" or name in self.refused):
            is_bound_last_try = tracked.role == "last-try" and name in self.waits.bound
            if tracked.role not in JOBS or is_bound_last_try:
                self.lost[name] = now
        if tracked.gang:
            workers = [(other, each) for other, each in self.pods.items() if each.gang == tracked.gang]
            if all(other in started_at or each.is_deleted for other, each in workers):
                self._verifier.let_finish(tracked.gang)
        is_due = {
            "finishes": any(each["status"]["phase"] in ("Succeeded", "Failed") for each in staying),
            "cancelled": name in self.waits.bound or now - tracked.created_at > CANCEL_SECONDS,
        }.get(tracked.ending, now - started_at.get(name, now) > 2 * (tracked.role in STATIC))
        # A deletion whose reply was lost is sent again, because the pod that showed it to be due may be gone.
        if is_due or tracked.is_deleting or any(name in names for names in (self.refused, self.given_up, self.lost)):
            tracked.is_deleting = True
            if tracked.role in STATIC:
                self._static_file(name).unlink()
            elif tracked.role in JOBS:
                self._namespace.api.delete("jobs", name, self._namespace.name)
            else:
                self._namespace.delete(name, force=tracked.ending == "force-deleted", wait=False)
            tracked.is_deleted = True
