"""The GPU Operator's Helm values, split into ours and those that leave the Operator the NVIDIA driver.

The defaults are those of the Operator's chart, version 26.7.
"""

from typing import Any

from dra_gpu.convert import yaml_writer
from dra_gpu.convert.report import Report, place
from dra_gpu.core.config.parse import parse_config
from dra_gpu.core.config.settings import SETTINGS, UNUSED
from dra_gpu.core.errors import InputError
from dra_gpu.core.layouts.mig_parted import parse_layouts
from dra_gpu.core.wording import nearest, quoted
from dra_gpu.explain.manifests import TOLERATION, check
from dra_gpu.explain.snapshot import Json

DRIVER_CONTAINER_ROOT = "/run/nvidia/driver"
BUILT_IN_LAYOUTS, LAYOUTS_KEY = "default-mig-parted-config", "config.yaml"
# The parts whose work dra-gpu takes over, or that would get in its way. The last two are off by default.
REPLACED = ("devicePlugin", "gfd", "migManager", "dcgmExporter")
REPLACED_IF_ON = ("dcgm", "nodeStatusExporter")
# Sections and keys that NVIDIA's other charts, and ours, do not have.
OWN_SECTIONS = (
    *("driver", "toolkit", "operator", "validator", "daemonsets", "hostPaths", "platform", "psa", "gds", "gdrcopy"),
    *("dcgmExporter", "dcgm", "nodeStatusExporter", "clusterPolicy", "gpuCluster", "draDriver"),
    *("sandboxWorkloads", "sandboxDevicePlugin", "kataSandboxDevicePlugin", "kataManager", "ccManager"),
    *("vgpuManager", "vgpuDeviceManager", "vfioManager", "extraObjects", "node-feature-discovery"),
)
OWN_KEYS = {"mig.strategy", "devicePlugin.config", "devicePlugin.env", "gfd.env", "cdi.enabled"}
SHARED_SECTIONS = (
    "devicePlugin",
    "gfd",
    "nfd",
    "cdi",
    "mig",
    "migManager",
    "global",
    "nameOverride",
    "fullnameOverride",
)
SECTIONS = (*OWN_SECTIONS, *SHARED_SECTIONS)
# How NVIDIA's own pod runs, which says nothing about ours.
POD_KEYS = (
    "enabled",
    "repository",
    "image",
    "version",
    "imagePullPolicy",
    "imagePullSecrets",
    "resources",
    "hostNetwork",
)
READ_KEYS = {
    "devicePlugin": ("config", "env", "mps"),
    "gfd": ("env",),
    "dcgmExporter": ("serviceMonitor", "service"),
    "migManager": ("config",),
    "mig": ("strategy",),
    "daemonsets": ("labels", "annotations", "priorityClassName", "tolerations", "updateStrategy", "rollingUpdate"),
}
VARIABLES = {
    *(variable for variables in SETTINGS.values() for variable in variables),
    *("DP_DISABLE_HEALTHCHECKS", "DP_ENABLE_HEALTHCHECKS", "ADDITIONAL_XIDS_TO_IGNORE"),
}
# Our chart sets these variables itself, from the value named here.
VALUE_FOR = {
    "MIG_STRATEGY": "migStrategy",
    "GDS_ENABLED": "gdsEnabled",
    "MOFED_ENABLED": "mofedEnabled",
    "GDRCOPY_ENABLED": "gdrcopyEnabled",
    "NVIDIA_DRIVER_ROOT": "nvidiaDriverRoot",
    "NVIDIA_DEV_ROOT": "nvidiaDevRoot",
    "NVIDIA_CDI_HOOK_PATH": "nvidiaCDIHookPath",
}
PART = {"enabled": bool, "env": [{"name!": str}]}
SHAPE = {
    **dict.fromkeys((*REPLACED, *REPLACED_IF_ON, "driver", "toolkit", "gds", "gdrcopy", "sandboxWorkloads"), PART),
    "devicePlugin": {**PART, "config": {"create": bool, "name": str, "default": str, "data": {"*": str}}},
    "dcgmExporter": {**PART, "serviceMonitor": {"enabled": bool, "interval": str, "additionalLabels": {"*": str}}},
    "migManager": {**PART, "config": {"create": bool, "name": str, "default": str, "data": {"*": str}}},
    "mig": {"strategy": ("none", "single", "mixed")},
    "hostPaths": {"*": str},
    "gpuCluster": {"deployCR": bool},
    "daemonsets": {
        "labels": {"*": str},
        "annotations": {"*": str},
        "priorityClassName": str,
        "tolerations": [TOLERATION],
        "updateStrategy": ("RollingUpdate", "OnDelete"),
    },
}


def are_operator_values(values: Json) -> bool:
    keys = {f"{section}.{key}" for section, fields in values.items() if isinstance(fields, dict) for key in fields}
    # Of the other charts only ours has a migManager, and its values name at least an image.
    has_mig_manager = "migManager" in values and values.keys() <= set(SECTIONS)
    return bool(values.keys() & OWN_SECTIONS or keys & OWN_KEYS or has_mig_manager)


class OperatorValues:
    def __init__(self, values: Json, source: str, report: Report) -> None:
        check(values, SHAPE, source, "")
        self._values, self._source, self._report = values, source, report

    def ours(self) -> Json:
        self._report.note(self._source, "Name dra-gpu's image when you install it: --set image.repository=IMAGE.")
        self._report_losses()
        ours = {
            "nvidiaDriverRoot": self._driver_root(),
            "kubeletRootDir": self._get("hostPaths.kubeletRootDir"),
            "runtimeSocket": self._runtime_socket(),
            "legacy": {"mode": "shim" if self._get("devicePlugin.enabled", True) else "off"},
            "migStrategy": self._get("mig.strategy", "single"),
            "migManager": self._mig_manager(),
            "gdsEnabled": self._get("gds.enabled"),
            "mofedEnabled": self._get("gds.enabled"),
            "gdrcopyEnabled": self._get("gdrcopy.enabled"),
            **self._config(),
            **self._variables(),
            "metrics": self._metrics(),
            "tolerations": self._get("daemonsets.tolerations"),
            "priorityClassName": self._get("daemonsets.priorityClassName"),
            "podLabels": self._get("daemonsets.labels"),
            "podAnnotations": self._get("daemonsets.annotations"),
            "updateStrategy": {"type": "OnDelete"} if self._get("daemonsets.updateStrategy") == "OnDelete" else None,
        }
        return {key: value for key, value in ours.items() if value}

    def leave_the_driver(self) -> Json:
        """Changes the values, so call it after `ours`. Returns what it set."""
        parts = (*REPLACED, *(part for part in REPLACED_IF_ON if self._get(f"{part}.enabled")))
        for part in parts:
            self._values.setdefault(part, {})["enabled"] = False
        if self._get("toolkit.enabled", True):
            self._note(
                "toolkit",
                "The container toolkit stays on, though dra-gpu does not need it: the Operator's upgrades of the "
                "NVIDIA driver wait for its validator, which does.",
            )
        return {part: {"enabled": False} for part in parts}

    def _get(self, path: str, default: Any = None) -> Any:
        *sections, key = path.split(".")
        return self._section(sections).get(key, default)

    def _section(self, path: list[str]) -> Json:
        fields = self._values
        for key in path:
            fields = fields.get(key, {})
        return fields

    def _where(self, path: str) -> str:
        *sections, key = path.split(".")
        fields = self._section(sections)
        return f"{place(fields, key) if key in fields else self._source} {path}"

    def _note(self, path: str, message: str) -> None:
        self._report.note(self._where(path), message)

    def _loss(self, path: str, message: str) -> None:
        self._report.loss(self._where(path), message)

    def _driver_root(self) -> str:
        root: str = self._get("hostPaths.driverInstallDir") or DRIVER_CONTAINER_ROOT
        if not self._get("driver.enabled", True):
            self._note(
                "driver.enabled",
                "The nodes have their own NVIDIA driver, so dra-gpu does not need the Operator. Once it is gone, set "
                "runtimeClass.create=true for pods that name the RuntimeClass nvidia, and containerd.cdi=enable for "
                "nodes with containerd 1.7.",
            )
            return "/" if root == DRIVER_CONTAINER_ROOT else root
        self._note(
            "driver", "If the nodes have their own NVIDIA driver, which the Operator prefers, set nvidiaDriverRoot=/."
        )
        self._note(
            "driver",
            "The Operator may not evict pods with claims when it replaces the NVIDIA driver, and then cannot unload "
            "it. dra-gpu names those pods in the Event DriverUpgradeBlocked, for you to delete.",
        )
        return root

    def _runtime_socket(self) -> str | None:
        sockets = (
            each for each in self._get("toolkit.env", ()) if each["name"] in ("CONTAINERD_SOCKET", "RUNTIME_SOCKET")
        )
        return next((each.get("value") for each in sockets), None)

    def _config(self) -> Json:
        path = "devicePlugin.config"
        name, default, files = (self._get(f"{path}.{key}") for key in ("name", "default", "data"))
        # Under the Operator, a node with no label and no default has no config, even if there is only one.
        choice = ({"default": default} if default else {}) | {"fallbackStrategies": ["empty"]}
        if not (files and self._get(f"{path}.create")):
            if files:
                self._loss(f"{path}.data", "The Operator ignores this without `create: true`, so it was left out.")
            if not name:
                return {}
            self._note(
                f"{path}.name",
                f"The ConfigMap {name} must be in dra-gpu's namespace: copy it, or install dra-gpu in the Operator's. "
                "If it has sharing.mps, set mps.enabled=true.",
            )
            return {"config": {"name": name, **choice}}
        if default and default not in files:
            raise InputError(
                f"{self._where(f'{path}.default')}: data has no key {quoted(default)}. Name one that it has."
            )
        uses_mps = False
        for key, text in files.items():
            try:
                uses_mps |= any(each.mps for each in parse_config(text.encode(), key, {}).replications)
            except InputError as error:
                self._loss(f"{path}.data", f"dra-gpu will refuse this config until it is corrected: {error}")
        config = {"map": {key: yaml_writer.Literal(text) for key, text in files.items()}, **choice}
        return {"config": config, "mps": {"enabled": True} if uses_mps else None}

    def _mig_manager(self) -> Json:
        if not self._get("migManager.enabled", True):
            return {}
        self._note(
            "migManager",
            "dra-gpu serves the label nvidia.com/mig.config once NVIDIA's MIG manager has left a node. It then keeps "
            "the GPUs in that layout, and replaces instances that are made by hand.",
        )
        config = self._layouts() | {"default": self._get("migManager.config.default")}
        config = {key: value for key, value in config.items() if value}
        return {"enabled": True} | ({"config": config} if config else {})

    def _layouts(self) -> Json:
        path = "migManager.config"
        name, files = self._get(f"{path}.name"), self._get(f"{path}.data")
        if not (files and self._get(f"{path}.create")):
            if files:
                self._loss(f"{path}.data", "The Operator ignores this without `create: true`, so it was left out.")
            if not name or name == BUILT_IN_LAYOUTS:
                return {}
            self._note(f"{path}.name", f"The ConfigMap {name} must be in dra-gpu's namespace. Copy it there.")
            return {"name": name}
        if LAYOUTS_KEY not in files:
            raise InputError(f"{self._where(f'{path}.data')}: there is no key {LAYOUTS_KEY}. Put the layouts under it.")
        try:
            parse_layouts(files[LAYOUTS_KEY].encode(), LAYOUTS_KEY)
        except InputError as error:
            self._loss(f"{path}.data", f"dra-gpu will refuse these layouts until they are corrected: {error}")
        # Without the name, which the Operator's own ConfigMap keeps.
        return {"create": True, "data": {LAYOUTS_KEY: yaml_writer.Literal(files[LAYOUTS_KEY])}}

    def _variables(self) -> Json:
        values: Json = {}
        variables = {}
        reasons = {variable: unused.reason for unused in UNUSED for variable in unused.variables}
        given = [(path, variable) for path in ("gfd.env", "devicePlugin.env") for variable in self._get(path, ())]
        for path, variable in given:
            name, value = variable["name"], variable.get("value", "")
            text = str(value).lower() if isinstance(value, bool) else str(value)
            if name in VALUE_FOR and text:
                values[VALUE_FOR[name]] = text.lower() in ("true", "t", "1") if name.endswith("_ENABLED") else text
            elif name in VARIABLES:
                variables[name] = {"name": name, "value": text}
            elif name in reasons:
                self._note(path, f"{name} is not needed: {reasons[name]}.")
            else:
                self._loss(path, f"dra-gpu does not read {name}.")
        return values | {"env": list(variables.values())}

    def _metrics(self) -> Json:
        if not self._get("dcgmExporter.enabled", True):
            return {"gpus": False}
        self._note(
            "dcgmExporter",
            "dra-gpu's own port serves GPU metrics in place of dcgm-exporter's. Compare docs/monitoring.md with your "
            "dashboards, and point your scraper there.",
        )
        path = "dcgmExporter.serviceMonitor"
        if not self._get(f"{path}.enabled"):
            return {}
        self._loss(path, "Set metrics.podMonitor.enabled=true if the cluster has the Prometheus Operator's CRDs.")
        monitor = {"interval": self._get(f"{path}.interval"), "labels": self._get(f"{path}.additionalLabels")}
        return {"podMonitor": {key: value for key, value in monitor.items() if value} | {"enabled": False}}

    def _report_losses(self) -> None:
        for key in self._values:
            if key not in SECTIONS:
                hint = f"Did you mean {meant}?" if (meant := nearest(key, SECTIONS)) else "It stays in its values."
                self._report.loss(place(self._values, key), f"The Operator is not known to read {quoted(key)}. {hint}")
        for section, keys in READ_KEYS.items():
            for key, value in self._get(section, {}).items():
                if _is_set(value) and key not in (*keys, *POD_KEYS):
                    self._report.loss(
                        f"{place(self._values[section], key)} {section}.{key}", "dra-gpu has no such value."
                    )
        if self._get("gfd.enabled") is False:
            self._loss("gfd.enabled", "dra-gpu labels its nodes, unless its config has `writeLabels: false`.")
        if self._get("sandboxWorkloads.enabled"):
            self._loss(
                "sandboxWorkloads",
                "dra-gpu has no vGPU management, and serves VFIO passthrough only to claims, with vfio.enabled. Keep "
                "it off the nodes that stay with the Operator, with nodeSelector.",
            )
        if self._get("gpuCluster.deployCR"):
            self._loss(
                "gpuCluster.deployCR",
                "A GPUCluster always runs NVIDIA's DRA driver, beside which dra-gpu serves no GPU. Move the Operator "
                "to a ClusterPolicy first. The values under draDriver were left out.",
            )


def _is_set(value: Any) -> bool:
    """The Operator's own file lists many keys with empty values."""
    return any(map(_is_set, value.values())) if isinstance(value, dict) else bool(value)
