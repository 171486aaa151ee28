"""Every single-valued setting: its key in the file, its variables, and for those without effect, the reason."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypeVar

from dra_gpu.core.config.document import Node
from dra_gpu.core.config.values import Report, Value

T = TypeVar("T")

# Each key, and the variables that override it, highest precedence first.
SETTINGS: Mapping[str, tuple[str, ...]] = {
    "version": (),
    "gpus": (),
    "legacy.mode": ("LEGACY_MODE",),
    "legacy.injection": (),
    "hooks": (),
    "migOrder": (),
    "waitSeconds": (),
    "writeLabels": (),
    "health.ignoredXids": (),
    "health.fatalXids": (),
    "health.ignoredFaults": (),
    "health.recoverySeconds": (),
    "health.autoReset": (),
    "flags.migStrategy": ("MIG_STRATEGY", "GFD_MIG_STRATEGY"),
    "flags.nvidiaDevRoot": ("NVIDIA_DEV_ROOT",),
    "flags.gdrcopyEnabled": ("GDRCOPY_ENABLED",),
    "flags.gdsEnabled": ("GDS_ENABLED",),
    "flags.mofedEnabled": ("MOFED_ENABLED",),
    "flags.nvswitchEnabled": ("NVSWITCH_ENABLED",),
    "flags.plugin.nvidiaCTKPath": ("NVIDIA_CDI_HOOK_PATH", "NVIDIA_CTK_PATH"),
    "flags.plugin.sharedDevicesAllocationPolicy": ("SHARED_DEVICES_ALLOCATION_POLICY",),
    "flags.gfd.machineTypeFile": ("GFD_MACHINE_TYPE_FILE",),
    "imex.channelIDs": ("IMEX_CHANNEL_IDS",),
    "imex.required": ("IMEX_REQUIRED",),
    "sharing.timeSlicing": (),
    "sharing.mps": (),
    "resources.gpus": (),
    "resources.mig": (),
}
OWN_SECTIONS = ("gpus", "legacy", "hooks", "migOrder", "writeLabels", "health", "waitSeconds")


@dataclass(frozen=True)
class Unused:
    """NVIDIA's settings that have no effect here for one reason."""

    keys: tuple[str, ...]
    variables: tuple[str, ...]
    reason: str
    in_force: tuple[str, ...] = ()  # values that ask for what happens anyway, and so need no warning


UNUSED = (
    Unused(
        ("flags.failOnInitError",),
        ("FAIL_ON_INIT_ERROR", "GFD_FAIL_ON_INIT_ERROR"),
        "dra-gpu stays up, reports that it is not ready and tries again",
    ),
    Unused(("flags.nvidiaDriverRoot",), (), "pass --host-driver-root or set NVIDIA_DRIVER_ROOT"),
    Unused(("flags.plugin.containerDriverRoot",), (), "pass --driver-root or set DRIVER_ROOT_CTR_PATH"),
    Unused(("flags.mpsRoot",), ("MPS_ROOT",), "MPS keeps its files in dra-gpu's plugin folder"),
    Unused(
        ("flags.deviceDiscoveryStrategy",),
        ("DEVICE_DISCOVERY_STRATEGY",),
        "GPUs are found through NVML",
        in_force=("auto", "nvml"),
    ),
    Unused(
        ("flags.plugin.passDeviceSpecs",), ("PASS_DEVICE_SPECS",), "device nodes are always declared to the runtime"
    ),
    Unused(
        ("flags.plugin.deviceListStrategy", "flags.plugin.cdiAnnotationPrefix"),
        ("DEVICE_LIST_STRATEGY", "CDI_ANNOTATION_PREFIX"),
        "legacy.injection chooses how devices reach a container",
    ),
    Unused(("flags.plugin.deviceIDStrategy",), ("DEVICE_ID_STRATEGY",), "devices go by UUID", in_force=("uuid",)),
    Unused(
        ("flags.useNodeFeatureAPI", "flags.gfd.outputFile"),
        ("GFD_USE_NODE_FEATURE_API", "USE_NODE_FEATURE_API", "GFD_OUTPUT_FILE"),
        "labels are written straight to the Node",
    ),
    Unused(
        ("flags.gfd.oneshot", "flags.gfd.sleepInterval"),
        ("GFD_ONESHOT", "GFD_SLEEP_INTERVAL"),
        "labels are updated when they change",
    ),
    Unused(("flags.gfd.noTimestamp",), ("GFD_NO_TIMESTAMP",), "there is no timestamp label", in_force=("true",)),
    Unused((), ("GFD_CONFIG_FILE",), "labels follow the file that CONFIG_FILE names"),
    Unused((), ("KUBELET_SOCKET",), "pass --device-plugin-directory"),
    Unused((), ("CDI_FEATURE_FLAGS", "CDI_DISABLE_HOOKS"), "the hooks key turns all hooks on or off"),
    Unused(
        (),
        ("IMAGE_NAME", "IMAGE_PULL_SECRETS", "IMAGE_PULL_POLICY", "SERVICE_ACCOUNT_NAME"),
        "dra-gpu creates no pods",
    ),
    Unused((), ("KUBE_API_QPS", "KUBE_API_BURST"), "dra-gpu has no client-side rate limit to tune"),
)


class Settings:
    """The keys of the file, and the environment variables."""

    def __init__(self, document: Node, source: str, environ: Mapping[str, str], report: Report) -> None:
        self._environ = environ
        self._report = report
        self.keys: dict[str, Value] = {}
        leaves = [*SETTINGS, *(key for unused in UNUSED for key in unused.keys)]
        self._walk(Value(document, "", source, report), [leaf.split(".") for leaf in leaves])

    def variable(self, name: str) -> Value:
        """An empty variable is unset, because charts leave many empty."""
        return Value(Node(self._environ.get(name, "").strip() or None, 0), name, None, self._report)

    def read(self, key: str, reader: Callable[[Value], T | None], default: T) -> T:
        return by_precedence([(value, reader(value)) for value in self.candidates(key)], default)

    def candidates(self, key: str) -> list[Value]:
        return [*map(self.variable, SETTINGS[key]), self.keys[key]]

    def warn_of_unused(self) -> None:
        for unused in UNUSED:
            for value in (*(self.keys[key] for key in unused.keys), *map(self.variable, unused.variables)):
                if value.given and not value.is_word(*unused.in_force):
                    value.warn(f"has no effect: {unused.reason}.")

    def _walk(self, value: Value, leaves: list[list[str]]) -> None:
        if leaves == [[]]:
            self.keys[value.path] = value
            return
        keys = list(dict.fromkeys(leaf[0] for leaf in leaves))
        strict = keys if value.path in OWN_SECTIONS else () if value.path else OWN_SECTIONS
        fields = value.fields(keys, strict=strict)
        for key in keys:
            self._walk(fields[key], [leaf[1:] for leaf in leaves if leaf[0] == key])


def by_precedence(readings: list[tuple[Value, T | None]], default: T) -> T:
    """The first value that is set. Later ones that differ from it get a warning."""
    stated = [(value, reading) for value, reading in readings if reading is not None]
    if not stated:
        return default
    winner, result = stated[0]
    for value, reading in stated[1:]:
        if reading != result:
            value.warn(f"has no effect: {winner.path} overrides it.")
    return result
