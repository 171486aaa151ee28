"""Clusters to make room in. Their slices and reports come from the daemon's own code."""

import copy
import itertools
from dataclasses import replace
from datetime import UTC, datetime

from dra_gpu.core.config.model import Config
from dra_gpu.core.deviceplugin.resources import legacy_resources
from dra_gpu.core.kube.node_status import ANNOTATION, status_annotation
from dra_gpu.core.ledger.entries import GrantedDevice, LedgerEntry
from dra_gpu.core.ledger.queue import Queue
from dra_gpu.core.resourceslice.desired_slices import desired_slices
from dra_gpu.core.resourceslice.devices import catalog
from dra_gpu.core.view import Features
from dra_gpu.core.withdrawal import by_uuid
from dra_gpu.explain.room.planner import Planner
from dra_gpu.explain.room.rules import MOVABLE
from dra_gpu.explain.room.verdict import plan_for
from dra_gpu.explain.room.what_if import WhatIf
from dra_gpu.explain.snapshot import Snapshot
from tests.cluster import manifests
from tests.cluster.fake_nodes import node_object, slice_objects
from tests.unit import gpus
from tests.unit.snapshots import held

NOW = datetime(2030, 1, 1, 12, tzinfo=UTC)
UNSCHEDULABLE = {"type": "PodScheduled", "status": "False", "message": "0/2 nodes are available."}


def partition(profile, **fields):
    where = f"device.attributes['gpu.nvidia.com'].profile == '{profile}'"
    return manifests.request(device_class=manifests.MIG, where=where, **fields)


class Room:
    """`nodes` has a list of models or a NodeView for each name. All objects are in the namespace `team`."""

    def __init__(self, features=None, config=None, **nodes):
        self.features, self.config = features or Features(), config or Config()
        self.views = {name: gpus.node(view) if isinstance(view, str) else view for name, view in nodes.items()}
        self.nodes = {name: node_object(name) for name in nodes}
        self.entries, self.withdrawals = {name: {} for name in nodes}, {name: [] for name in nodes}
        self.pods, self.claims, self.others, self._numbers = {}, {}, [], itertools.count()

    def pending(self, name, *requests, limits=None, priority=10, devices=None, **spec):
        """It has a claim for these requests, or without them and without limits for one GPU."""
        has_claim = requests or not limits
        pod = manifests.pod(name, templates=["gpu"] if has_claim else [], limits=limits, priority=priority, **spec)
        created = f"2030-01-01T00:00:00.{next(self._numbers):06}Z"
        pod["metadata"] |= {"namespace": "team", "uid": name, "labels": {"app": name[0]}, "creationTimestamp": created}
        pod["status"] = {"phase": "Pending", "conditions": [UNSCHEDULABLE]}
        if has_claim:
            pod["status"]["resourceClaimStatuses"] = [{"name": "gpu", "resourceClaimName": name}]
            self.claims[name] = manifests.claim(name, *requests, **devices or {}) | {"status": {}}
            self.claims[name]["metadata"] |= {"namespace": "team", "uid": f"claim-{name}"}
        self.pods[name] = pod
        return pod

    def claiming(self, name, *devices, node="a", asks=None, result=None, **options):
        """A pod that runs with these devices. Its label `app` and its controller are its name's first letter."""
        pod = self._running(name, node, asks or manifests.request(count=len(devices)), **options)
        self.allocate(name, node, *devices, **result or {})
        return pod

    def allocate(self, name, node, *devices, **result):
        self.claims[name]["status"] = held(name, *devices, node=node, **result)["status"]
        self.claims[name]["status"]["reservedFor"] = [{"name": name, "uid": name}]
        known = catalog(self.views[node], self.features)
        grants = tuple(GrantedDevice(device, known[device].ref) for device in devices)
        self.entries[node][name] = LedgerEntry(name, "dra", "active", grants, pods=(name,))

    def legacy(self, name, *positions, node="a", resource="nvidia.com/gpu", **options):
        """A pod that runs with the IDs at these positions of kubelet's list."""
        pod = self._running(name, node, limits={resource: len(positions)}, **options)
        self.grant(name, node, resource, *positions)
        return pod

    def grant(self, name, node, resource, *positions):
        (listed,) = (each.devices for each in legacy_resources(self.views[node], self.config) if each.name == resource)
        grants = tuple(
            GrantedDevice(d.id, d.ref, resource, sharing=d.sharing) for d in map(listed.__getitem__, positions)
        )
        self.entries[node][name] = LedgerEntry(name, "legacy", "active", grants, pods=(name,))

    def _running(self, name, node, *requests, priority=0, movable=False, owner=None, minute=0, **spec):
        pod = self.pending(name, *requests, priority=priority, nodeName=node, **spec)
        ready = [{"type": "Ready", "status": "True"}]
        pod["status"] |= {"phase": "Running", "conditions": ready, "startTime": f"2030-01-01T00:{minute:02}:00Z"}
        pod["metadata"]["annotations"] = {MOVABLE: "true"} if movable else {}
        if kind := ("ReplicaSet" if movable and owner is None else owner):
            version = "batch/v1" if kind == "Job" else "apps/v1"
            reference = {"apiVersion": version, "kind": kind, "name": name[0], "uid": name[0], "controller": True}
            pod["metadata"]["ownerReferences"] = [reference]
        return pod

    def share(self, claim, *names, **options):
        """These pods, and the one that has it already, name the claim."""
        for name in claim, *names:
            pod = self.pods.get(name) or self._running(name, self.pods[claim]["spec"]["nodeName"], **options)
            pod["spec"]["resourceClaims"] = [{"name": "gpu", "resourceClaimName": claim}]
            del pod["status"]["resourceClaimStatuses"]
        for name in names:
            del self.claims[name]
            self.claims[claim]["status"]["reservedFor"].append({"name": name, "uid": name})

    def budget(self, app, allowed, name=None, status=None, **spec):
        metadata, spec = {"namespace": "team", "name": name or app}, {"selector": {"matchLabels": {"app": app}}} | spec
        status = {"disruptionsAllowed": allowed} | (status or {})
        self.others.append({"kind": "PodDisruptionBudget", "metadata": metadata, "spec": spec, "status": status})

    def job(self, name, **spec):
        self.others.append({"kind": "Job", "metadata": {"namespace": "team", "name": name, "uid": name}, "spec": spec})

    def published(self, name):
        """The Node, brought up to date, and its slices."""
        view, node = self.views[name], self.nodes[name]
        withdrawals = by_uuid(self.withdrawals[name], view.inventory, view.numbers)
        view = replace(view, entries=tuple(self.entries[name].values()), withdrawals=withdrawals)
        report = status_annotation(
            view, self.config, None, (), Queue(), in_pod=False, features=self.features, settled=withdrawals
        )
        node["metadata"].setdefault("annotations", {})[ANNOTATION] = report
        resources, status = legacy_resources(view, self.config), node["status"]
        status["capacity"] = status["capacity"] | {each.name: str(len(each.devices)) for each in resources}
        status["allocatable"] = status["allocatable"] | {each.name: str(len(each.healthy_ids)) for each in resources}
        return [node, *slice_objects(desired_slices(view, self.features, name))]

    def objects(self):
        return [*(each for name in self.nodes for each in self.published(name)), *self.stored()]

    def stored(self):
        return [*self.pods.values(), *self.claims.values(), *self.others]

    def snapshot(self):
        snapshot = Snapshot.of(self.objects())
        snapshot.version, snapshot.now = self.features.server_version, NOW
        return snapshot

    def plan(self, name, own_order=None, **options):
        snapshot = self.snapshot()
        before = copy.deepcopy(snapshot.objects)
        found = plan_for(Planner(WhatIf(snapshot, own_order)), snapshot, self.pods[name], **options)
        assert snapshot.objects == before, "planning must change nothing"
        return found
