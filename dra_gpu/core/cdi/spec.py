"""CDI names and specs. Claims use NVIDIA's names, so that kubelet's checkpoint stays valid after a migration."""

from collections.abc import Mapping
from typing import Any

from dra_gpu.core.cdi.edits import ContainerEdits, DeviceNode
from dra_gpu.core.ledger.entries import Api, GrantedDevice, LedgerEntry

KINDS: Mapping[Api, str] = {"dra": "k8s.gpu.nvidia.com/claim", "legacy": "k8s.device-plugin.nvidia.com/gpu"}


def file_prefix(api: Api) -> str:
    return KINDS[api].replace("/", "-") + "_"


def cdi_device_name(entry: LedgerEntry, grant: GrantedDevice) -> str:
    """Unique to the entry, because a name that is reused for other content could inject the wrong GPU."""
    if entry.api == "legacy":
        return entry.id
    share_id = None if entry.injection == "foreign" else grant.share_id  # NVIDIA's names leave it out
    return "-".join(filter(None, (entry.id, grant.device, share_id)))


def cdi_device_id(entry: LedgerEntry, grant: GrantedDevice) -> str:
    return f"{KINDS[entry.api]}={cdi_device_name(entry, grant)}"


def cdi_spec(api: Api, common: ContainerEdits, devices: Mapping[str, ContainerEdits], *, gids: bool) -> dict[str, Any]:
    """A runtime rejects a version that it does not know, so `gids` says whether it reads 0.7.0."""
    uses_gids = gids and any(edits.additional_gids for edits in (common, *devices.values()))
    return {
        "cdiVersion": "0.7.0" if uses_gids else "0.5.0",
        "kind": KINDS[api],
        "devices": [{"name": name, "containerEdits": _edits(edits, uses_gids)} for name, edits in devices.items()],
        "containerEdits": _edits(common, uses_gids),
    }


def _edits(edits: ContainerEdits, gids: bool) -> dict[str, Any]:
    fields = {
        "env": list(edits.env),
        "deviceNodes": [_device_node(node) for node in edits.device_nodes],
        "mounts": [
            {"hostPath": mount.host_path, "containerPath": mount.container_path, "options": list(mount.options)}
            for mount in edits.mounts
        ],
        "hooks": [
            {"hookName": hook.stage, "path": hook.path, "args": list(hook.args), "env": list(hook.env)}
            | ({"timeout": hook.timeout} if hook.timeout else {})
            for hook in edits.hooks
        ],
        "additionalGids": list(edits.additional_gids) if gids else [],
    }
    return {key: value for key, value in fields.items() if value}


def _device_node(node: DeviceNode) -> dict[str, Any]:
    entry = {"path": node.path, "type": "c", "major": node.major, "minor": node.minor, "fileMode": node.file_mode}
    if node.host_path not in (None, node.path):
        entry["hostPath"] = node.host_path
    if node.gid:
        entry["gid"] = node.gid
    return entry | {"permissions": "rwm"}
