"""What a container's GPU resources ask for, in a claim's terms."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from dra_gpu import DRIVER_NAME
from dra_gpu.convert.report import NotConvertible
from dra_gpu.core.resourceslice.device_classes import CLASS_TYPES
from dra_gpu.explain.snapshot import Json, amount

GPU = "nvidia.com/gpu"
MEMORY, MEMORY_PERCENT, CORES, PRIORITY = HAMI_RESOURCES = tuple(
    f"nvidia.com/{name}" for name in ("gpumem", "gpumem-percentage", "gpucores", "priority")
)
PARTITION = re.compile(r"nvidia\.com/mig-((?:[0-9]+c\.)?[0-9]+g\.[0-9]+gb)(\.me|\.me\.all|\.gfx|-me|)")
ATTRIBUTES = f"device.attributes['{DRIVER_NAME}']"
CLASSES = {device_type: name for name, device_type in CLASS_TYPES.items()}


@dataclass(frozen=True)
class Ask:
    """One sort of device."""

    type: str  # gpu, mig or share
    selectors: tuple[str, ...] = ()
    memory: str = ""  # to take from a GPU that is shared by memory
    pieces: tuple[tuple[str, ...], ...] = ()  # the selectors for 2, 3 and more shares of one GPU that add up to it

    def alternatives(self) -> list[Json]:
        """For `firstAvailable`: one share that is large enough, or else as few as possible of one GPU."""
        asks = (self, *(Ask(self.type, selectors) for selectors in self.pieces))
        return [{"name": f"from-{count}", **ask.request(count)} for count, ask in enumerate(asks, 1)]

    def request(self, count: int) -> Json:
        fields = {
            "deviceClassName": CLASSES[self.type],
            "count": count,
            "selectors": [{"cel": {"expression": expression}} for expression in self.selectors],
            "capacity": self.memory and {"requests": {"memory": self.memory}},
        }
        return {key: value for key, value in fields.items() if value}


def ask_for(resource: str) -> Ask | None:
    """For the names that mean the same on every cluster, which nvidia.com/gpu does not."""
    if resource == f"{GPU}.shared":
        return Ask("share")
    if match := PARTITION.fullmatch(resource):
        profile = match[1] + re.sub(r"^\.", "+", match[2])  # a resource's name cannot have a plus
        return Ask("mig", (f"{ATTRIBUTES}.profile == '{profile}'",))
    return None


def is_convertible(resource: str) -> bool:
    return resource in (GPU, *HAMI_RESOURCES) or ask_for(resource) is not None


def may_be_gpu(resource: str) -> bool:
    """Administrators name GPUs as they like under nvidia.com/, but NVIDIA's network cards are there too."""
    if re.match(r"nvidia\.com/.*(hostdev|rdma|mlnx|roce|sriov|infiniband)", resource):
        return False
    return bool(re.match(r"nvidia\.com/|volcano\.sh/v?gpu|aliyun\.com/gpu|tencent\.com/vcuda", resource))


def counts_of(container: Json) -> Mapping[str, int]:
    """Of the resources that can be converted, those above zero."""
    limits, requests = (container.get("resources", {}).get(section, {}) for section in ("limits", "requests"))
    counts = {}
    for resource, written in (requests | limits).items():
        if not is_convertible(resource):
            continue
        count = amount(written)
        if count != amount(requests.get(resource, written)):
            raise NotConvertible(f"The request and the limit for {resource} differ. Make them equal.")
        if count < 0 or not isinstance(count, int):
            raise NotConvertible(f"{resource} is {written}. Write a whole number, 0 or more.")
        if count:
            counts[resource] = count
    return counts
