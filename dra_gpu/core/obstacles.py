"""What each obstacle keeps off offer, for the Node's status and its Events."""

from collections.abc import Mapping
from dataclasses import dataclass

from dra_gpu.core.config.model import Config
from dra_gpu.core.deviceplugin.plan import offered_when_idle
from dra_gpu.core.kinds.share import ShareHandler
from dra_gpu.core.resourceslice.devices import devices_by_gpu
from dra_gpu.core.view import Features, NodeView


@dataclass(frozen=True)
class ObstacleReport:
    kind: str
    message: str
    gpus: tuple[str, ...]  # by name: those that it applies to
    withheld: Mapping[str, tuple[str, ...]]  # each extended resource or DeviceClass that is off offer, with its GPUs

    @property
    def summary(self) -> str:
        what = " or ".join(f"{name} on {', '.join(gpus)}" for name, gpus in self.withheld.items())
        return f"This node offers no {what}: {self.message}"


def obstacle_reports(view: NodeView, config: Config, features: Features) -> tuple[ObstacleReport, ...]:
    reports = []
    alike: dict[tuple[str, str], set[str | None]] = {}
    for obstacle in view.obstacles:
        alike.setdefault((obstacle.kind, obstacle.message), set()).add(obstacle.gpu_uuid)
    for (kind, message), where in alike.items():
        uuids = [gpu.uuid for gpu in view.inventory.gpus if where & {None, gpu.uuid}]
        names = {uuid: f"gpu-{view.numbers[uuid]}" for uuid in sorted(uuids, key=view.numbers.__getitem__)}
        withheld = {
            offer: tuple(name for uuid, name in names.items() if uuid in users)
            for offer, users in _affected(kind, view, config, features).items()
            if not users.isdisjoint(names)
        }
        if names:
            reports.append(ObstacleReport(kind, message, tuple(names.values()), withheld))
    return tuple(reports)


def _affected(kind: str, view: NodeView, config: Config, features: Features) -> dict[str, set[str]]:
    """The UUIDs of the GPUs that this kind of obstacle would keep off offer, by extended resource or DeviceClass."""
    found: dict[str, set[str]] = {}
    for planned in offered_when_idle(view, config):
        needs = {"no-mps": planned.replication and planned.replication.mps, "no-limit": planned.limited}
        if kind == "no-injection" or needs.get(kind):
            found.setdefault(planned.advertised_as, set()).add(planned.gpu.uuid)
    for parent in devices_by_gpu(view, features) if kind in ("no-mps", "no-limit") else ():
        is_enforced = parent.policy.enforce_mps if kind == "no-mps" else parent.policy.enforce_cgroup
        if is_enforced and any(device.ref.share for device in parent.devices):
            found.setdefault(ShareHandler.device_class, set()).add(parent.gpu.uuid)
    return found
