"""Changes one pod template from GPU resources to claims."""

import itertools
from collections import Counter
from collections.abc import Callable, Mapping

from dra_gpu.convert import asks, hami
from dra_gpu.convert.asks import GPU, Ask
from dra_gpu.convert.claim_plan import Container, PlannedClaim, plan_claims
from dra_gpu.convert.report import NotConvertible, Report
from dra_gpu.convert.yaml_editor import Added
from dra_gpu.explain.snapshot import Json

TOLERATION = {"key": GPU, "operator": "Exists", "effect": "NoSchedule"}
GPU_NOTE = f"{GPU} became whole GPUs. If your nodes serve replicas or partitions under that name, see --gpu-means."
SHARE_NOTE = "Shares need a rule in dra-gpu's config, such as `gpus: [{shares: 4}]`. NVIDIA's replicas serve no claims."
DISTINCT_NOTE = (
    "A container's shares must lie on different GPUs. That needs Kubernetes 1.35 and the gate DRAConsumableCapacity: "
    "1.34 ignores it with the gate, and leaves the pod waiting without."
)
TOLERATION_NOTE = f"A toleration for the taint {GPU} was added, as many clusters do only for pods with that resource."


class PodConverter:
    def __init__(self, gpu_means: str, report: Report, where: str) -> None:
        self._gpu_means, self._report, self._where = gpu_means, report, where

    def convert(self, pod: Json, template_for: Callable[[Json], str]) -> bool:
        """Returns whether the pod got claims. Raises NotConvertible before anything is changed.

        `template_for` gives the name of a claim template with these `devices`.
        """
        spec, annotations = pod["spec"], pod.get("metadata", {}).get("annotations", {})
        init = spec.get("initContainers", [])
        containers = [*init, *spec["containers"]]
        counts = [_counts_of(container) for container in containers]
        wishes = [
            Container(self._asks(counted, annotations), index < len(init) and each.get("restartPolicy") != "Always")
            for index, (each, counted) in enumerate(zip(containers, counts, strict=True))
        ]
        claims = plan_claims(wishes, hami.binds_numa(annotations))
        if claims and spec.get("nodeName"):
            raise NotConvertible(
                "nodeName keeps the pod from the scheduler, which alone allocates claims. Use a nodeSelector on "
                "kubernetes.io/hostname."
            )
        if claims:
            self._describe(annotations, counts, claims)
            _add_claims(spec, containers, claims, template_for)
            self._keep_schedulable(spec)
            _remove(pod, ("metadata", "annotations"), hami.ANNOTATIONS.__contains__)
        for container, section in itertools.product(containers, ("limits", "requests")):
            _remove(container, ("resources", section), asks.is_convertible)
        return bool(claims)

    def _asks(self, counts: Mapping[str, int], annotations: Json) -> Counter[Ask]:
        found: Counter[Ask] = Counter()
        for resource, count in counts.items():
            ask = hami.ask_for(counts, annotations, self._gpu_means) if resource == GPU else asks.ask_for(resource)
            if ask:
                found[ask] += count
        return found

    def _describe(self, annotations: Json, all_counts: list[Mapping[str, int]], claims: list[PlannedClaim]) -> None:
        for counts in (counts for counts in all_counts if GPU in counts):
            ask = hami.ask_for(counts, annotations, self._gpu_means)
            for message in hami.losses(counts, ask):
                self._report.loss(self._where, message)
            for message in hami.notes(counts, ask):
                self._report.note(self._where, message)
            if ask.type == "gpu" and not counts.keys() & asks.HAMI_RESOURCES:
                self._report.note(self._where, GPU_NOTE)
        for key in annotations:
            if key.startswith("hami.io/"):
                self._report.loss(self._where, f"The annotation {key} has no effect without HAMi. Remove it.")
        if any(claim.ask.type == "share" for claim in claims):
            self._report.note(self._where, SHARE_NOTE)
        if any("distinctAttribute" in each for claim in claims for each in claim.devices.get("constraints", ())):
            self._report.note(self._where, DISTINCT_NOTE)

    def _keep_schedulable(self, spec: Json) -> None:
        if not any(map(_tolerates_gpu_nodes, spec.get("tolerations", ()))):
            spec.setdefault("tolerations", []).append(Added(TOLERATION))
            self._report.note(self._where, TOLERATION_NOTE)
        scheduler = spec.get("schedulerName", "default-scheduler")
        if scheduler == hami.SCHEDULER:
            del spec["schedulerName"]
        elif scheduler != "default-scheduler":
            self._report.note(self._where, f"The scheduler {scheduler} must be able to allocate claims. Check that.")


def _counts_of(container: Json) -> Mapping[str, int]:
    counts = asks.counts_of(container)
    resources = container.get("resources", {})
    is_named = any(GPU in resources.get(section, ()) for section in ("limits", "requests"))
    if not is_named and counts.keys() & {asks.MEMORY, asks.MEMORY_PERCENT, asks.CORES}:
        return {GPU: 1, **counts}  # HAMi's default
    return counts


def _tolerates_gpu_nodes(toleration: Json) -> bool:
    key, effect = toleration.get("key", ""), toleration.get("effect", "")
    return toleration.get("operator") == "Exists" and key in (GPU, "") and effect in ("NoSchedule", "")


def _add_claims(
    spec: Json, containers: list[Json], claims: list[PlannedClaim], template_for: Callable[[Json], str]
) -> None:
    uses = spec.setdefault("resourceClaims", [])
    taken = {use["name"] for use in uses}
    names = (f"gpu-{number}" if number > 1 else "gpu" for number in itertools.count(1))
    free = (name for name in names if name not in taken)
    for index, (claim, name) in enumerate(zip(claims, free, strict=False)):
        # Some kubelets fail a pod that lists a claim in use before a new one.
        uses.insert(index, Added(name=name, resourceClaimTemplateName=template_for(claim.devices)))
        for user in claim.users:
            containers[user]["resources"].setdefault("claims", []).append(Added(name=name))


def _remove(fields: Json, path: tuple[str, ...], is_unwanted: Callable[[str], bool]) -> bool:
    """Remove keys from the mapping at `path`, and each mapping that this empties. Returns whether `fields` is one."""
    if path:
        unwanted = [path[0]] if _remove(fields.get(path[0], {}), path[1:], is_unwanted) else []
    else:
        unwanted = list(filter(is_unwanted, fields))
    for key in unwanted:
        del fields[key]
    return bool(unwanted) and not fields
