"""Pods of every kind, which come and go in every way."""

import contextlib
import itertools
import time
from collections import Counter
from dataclasses import dataclass

from dra_gpu.sim.cluster.api import UNREACHABLE
from tests.cluster.manifests import MIG, SHARE, legacy_pod, opaque, pod, request, template

AT_ONCE = 16
# Kubelet takes a minute or more to try a failed pod again, unless the pod changes.
NUDGE_SECONDS = 5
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
# What a pod of each sort must find in its container, and how common the sort is.
SORTS = {
    "gpu": ("whole", 1, 12),
    "gpus": ("whole", 2, 3),
    "sliced": ("whole", 1, 5),
    "small": ("mig", 1, 22),
    "large": ("mig", 1, 8),
    "share": ("share", 1, 22),
    "legacy": ("whole", 1, 25),
    "legacies": ("whole", 2, 3),
}
FATES = {"finishes": 70, "deleted": 12, "force-deleted": 12, "cancelled": 6}


@dataclass
class Tenant:
    sort: str
    fate: str
    touched_at: float
    is_dismissed: bool = False


class Churn:
    def __init__(self, namespace, judge, random):
        self._namespace, self._judge, self._random = namespace, judge, random
        self._numbers = itertools.count()
        self.tenants, self.refused, self.remaining = {}, set(), 0
        self._moved_at, self._last_seen = time.monotonic(), None
        namespace.create(TEMPLATES)

    @property
    def ran(self):
        """How many pods of each sort have had their devices."""
        return Counter(self.tenants[name].sort for name in list(self._judge.started_at) if name in self.tenants)

    def manifest(self, name, sort, life, stubborn=False, restart="OnFailure"):
        kind, count, _ = SORTS[sort]
        # With Never, Kubernetes fails or strands a pod whose start is cut short. The host's network saves CPU.
        options = {"restartPolicy": restart, "hostNetwork": True, "terminationGracePeriodSeconds": 3}
        bare = legacy_pod(name, count, **options) if "legac" in sort else pod(name, templates=[sort], **options)
        return self._judge.watch(bare, kind, count, life, stubborn)

    def step(self, keep_going):
        with contextlib.suppress(*UNREACHABLE):
            pods = [each for each in self._namespace.items("pods") if each["metadata"]["name"] in self.tenants]
            self.remaining = len(pods)
            self._judge.read()
            for each in pods:
                self._tend(each)
            staying = sum("deletionTimestamp" not in each["metadata"] for each in pods)
            for _ in range(AT_ONCE - staying if keep_going else 0):
                self._add()
            seen = {each["metadata"]["name"] for each in pods}
            if seen != self._last_seen:
                self._moved_at, self._last_seen = time.monotonic(), seen
        assert time.monotonic() - self._moved_at < STUCK_SECONDS, f"these pods are stuck: {self._last_seen}"

    def disturbed(self):
        """Those with a run that ended early. A pod may run twice: a killed containerd forgets an exit status."""
        said = self._judge.said
        return [
            name
            for name, tenant in self.tenants.items()
            if said[name, "started"] > (said[name, "finished"] if tenant.fate == "finishes" else 1)
        ]

    def never_ran(self):
        """Kubelet refuses an older pod for good if the plugin is away just then. All others must run."""
        patient = {name for name, tenant in self.tenants.items() if tenant.fate != "cancelled"}
        return sorted(patient - self.refused - self._judge.started_at.keys())

    def _add(self):
        (sort,) = self._random.choices(list(SORTS), [weight for _, _, weight in SORTS.values()])
        (fate,) = self._random.choices(list(FATES), list(FATES.values()))
        life = round(self._random.uniform(0.2, 2), 1) if fate == "finishes" else 3600
        name = f"{sort}-{next(self._numbers)}"
        self.tenants[name] = Tenant(sort, "cancelled", time.monotonic())  # the reply may be lost
        self.remaining += 1
        self._namespace.create(self.manifest(name, sort, life, stubborn=fate == "force-deleted"))
        self.tenants[name].fate = fate

    def _tend(self, each):
        name, status = each["metadata"]["name"], each["status"]
        tenant, now = self.tenants[name], time.monotonic()
        has_started = name in self._judge.started_at
        if "legac" in tenant.sort and status.get("reason") in ("UnexpectedAdmissionError", "OutOfnvidia.com/gpu"):
            self.refused.add(name)
        is_due = {
            "finishes": False,
            "cancelled": each["spec"].get("nodeName") or now - tenant.touched_at > NUDGE_SECONDS,
        }.get(tenant.fate, has_started)
        if not tenant.is_dismissed and (is_due or status["phase"] in ("Succeeded", "Failed")):
            self._namespace.delete(name, force=tenant.fate == "force-deleted", wait=False)
            tenant.is_dismissed, tenant.touched_at = True, now
        elif each["spec"].get("nodeName") and not has_started and now - tenant.touched_at > NUDGE_SECONDS:
            tenant.touched_at = now
            change = {"metadata": {"annotations": {"test/nudge": str(now)}}}
            self._namespace.api.patch("pods", name, change, self._namespace.name)
