"""What can differ between throw-away clusters."""

from dataclasses import dataclass

from dra_gpu.core.errors import InputError

RELEASES = {"1.34": "1.34.3", "1.33": "1.33.4", "1.32": "1.32.3"}
# The versions of resource.k8s.io that have to be switched on.
BETA_APIS = {"1.34": (), "1.33": ("v1beta1", "v1beta2"), "1.32": ("v1beta1",)}


@dataclass(frozen=True)
class Options:
    version: str = "1.34"
    gates: tuple[str, ...] = ()  # "DRADeviceTaints" turns one on, "DRAAdminAccess=false" off
    cdi: bool = True  # containerd's enable_cdi

    def __post_init__(self) -> None:
        if self.version not in RELEASES:
            raise InputError(f"no throw-away cluster of version {self.version!r}. Choose from {', '.join(RELEASES)}.")

    def feature_gates(self) -> dict[str, str]:
        needed = {"DynamicResourceAllocation": "true"} if BETA_APIS[self.version] else {}
        return needed | {name: value or "true" for name, _, value in (gate.partition("=") for gate in self.gates)}

    def has_device_taints(self) -> bool:
        return self.feature_gates().get("DRADeviceTaints") == "true"

    def extra_apis(self) -> list[str]:
        versions = [*BETA_APIS[self.version], *(["v1alpha3"] if self.has_device_taints() else [])]
        return [f"resource.k8s.io/{version}" for version in versions]
