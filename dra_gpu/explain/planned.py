"""The cluster as it would be with what is only planned: the objects of a file, and the pods that would be placed."""

from collections.abc import Sequence
from dataclasses import replace

from dra_gpu.explain import capacity
from dra_gpu.explain.manifests import CLAIM_KINDS
from dra_gpu.explain.pod_templates import plain_kind
from dra_gpu.explain.references import key_in
from dra_gpu.explain.search import Pick
from dra_gpu.explain.snapshot import Json, Snapshot, key_of
from dra_gpu.explain.workloads import Key, Workload


def given_objects(inputs: Sequence[Json], namespace: str) -> dict[Key, Json]:
    """Those that come from a file and have never been applied."""
    standard = (source for source in inputs if "." not in source["kind"] or source["kind"].endswith(".k8s.io/v1"))
    new = (source for source in standard if "uid" not in source["metadata"])
    return {key_in(plain_kind(source), *key_of(source, namespace)[1:]): source for source in new}


def with_inputs(snapshot: Snapshot, inputs: Sequence[Json], namespace: str) -> Snapshot:
    objects = dict(snapshot.objects)
    for source in inputs:
        key = kind, space, name = key_of(source, namespace)
        if kind == "DeviceClass":
            known = [{"metadata": {"name": other}, "spec": spec} for other, spec in snapshot.classes.items()]
            objects[kind] = [*objects.get(kind, known), source]
        elif kind in CLAIM_KINDS:
            objects[kind] = [*objects.get(kind, ()), {"kind": kind, "metadata": {"namespace": space, "name": name}}]
        elif kind == "ResourceQuota":
            quotas = {key_of(quota): quota for quota in objects.get(kind, ())}
            quotas[key] = quotas.get(key, {}) | source | {"metadata": {"namespace": space, "name": name}}
            objects[kind] = list(quotas.values())
    named, given = dict(snapshot.named), given_objects(inputs, namespace)
    unapplied = frozenset(key for key in given if not isinstance(named.get(key), dict))
    for key, source in given.items():
        if key[0] != "PersistentVolumeClaim" or key in unapplied:  # one that exists stays bound
            named[key] = source
    return replace(snapshot, objects=objects, named=named, unapplied=unapplied)


def with_pods_placed(snapshot: Snapshot, workload: Workload, places: Sequence[tuple[str, list[Pick]]]) -> Snapshot:
    pods, claims = list(snapshot.all("Pod")), list(snapshot.all("ResourceClaim"))
    for number, (node, picks) in enumerate(places):
        name = f"{workload.key[2]}-{number}"
        metadata = workload.pod.get("metadata", {}) | {"namespace": workload.key[1], "name": name}
        pods.append({"kind": "Pod", "metadata": metadata, "spec": workload.spec | {"nodeName": node}})
        status = {
            "allocation": {"devices": {"results": list(map(allocation_result, picks))}},
            "reservedFor": [{"name": name}],
        }
        claims.append({"kind": "ResourceClaim", "metadata": metadata, "status": status})
    return replace(snapshot, objects=snapshot.objects | {"Pod": pods, "ResourceClaim": claims})


def allocation_result(pick: Pick) -> Json:
    device = pick.device
    consumed = (capacity.demand(pick.request, device) or {}) if device.shared else {}
    return {
        "driver": device.pool[0],
        "pool": device.pool[1],
        "device": device.name,
        "adminAccess": pick.request.admin,
        "consumedCapacity": {name: f"{float(size):f}" for name, size in consumed.items()},
    }
