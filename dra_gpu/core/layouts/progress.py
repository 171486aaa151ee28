"""How far a node is with its layout: which GPUs are off offer, whom they wait for, and what the state label says."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Literal

from dra_gpu.core.gpu.inventory import Fault, Gpu
from dra_gpu.core.layouts.generated import ALL_DISABLED
from dra_gpu.core.layouts.plan import LayoutPlan, Steps
from dra_gpu.core.ledger.entries import GrantedDevice, LedgerEntry
from dra_gpu.core.withdrawal import MIG_LAYOUT, RESET_FAILED, Withdrawal

ORDER_LABEL = "nvidia.com/mig.config"
STATE_LABEL = "nvidia.com/mig.config.state"
# The layout that the state is about. It also shows that the state is ours, and not that of NVIDIA's MIG manager.
ANSWERED_ANNOTATION = "gpu.nvidia.com/mig.config"
# With one of these faults, a GPU's instances are only remembered.
UNREADABLE = ("gpu-lost", "unresponsive", "unreadable", "reset-required")
NVIDIA_SERVES = (
    f"NVIDIA's MIG manager runs on this node, so dra-gpu leaves the label {ORDER_LABEL} to it. To have dra-gpu serve "
    "the label, give the GPU Operator migManager.enabled=false."
)

State = Literal["pending", "success", "failed"]


def withdrawals(plan: LayoutPlan | None) -> list[Withdrawal]:
    """Derived from the hardware, so that no restart or reboot leaves a moment in which the wrong shape is offered."""
    if plan is None:
        return []
    message = f"it gets the MIG layout {plan.name} once no pod holds it"
    return [Withdrawal(uuid, MIG_LAYOUT, message, closes=False) for uuid in plan.changes]


def unreadable(plan: LayoutPlan, faults: Iterable[Fault], withdrawn: Iterable[Withdrawal]) -> dict[str, str]:
    """Why, by UUID. After a failed reset, nothing that the GPU says can be trusted."""
    selected = {*plan.changes, *plan.matching}
    failed = {w.gpu: w.message for w in withdrawn if w.gpu and w.gpu in selected and w.kind == RESET_FAILED}
    return failed | {f.gpu_uuid: f.message for f in faults if f.gpu_uuid in selected and f.kind in UNREADABLE}


def state_of(plan: LayoutPlan, failures: Mapping[str, str], *, is_settled: bool) -> State:
    if plan.error or failures:
        return "failed"
    return "success" if is_settled and not plan.changes else "pending"


def unserved(name: str | None, gpus: Sequence[Gpu]) -> list[str]:
    """For a node on which nobody serves the label. The GPU Operator sets all-disabled unasked."""
    if not name or not gpus or (name == ALL_DISABLED and not any(gpu.mig and gpu.mig.enabled for gpu in gpus)):
        return []
    remedy = "Set the Helm value migManager.enabled=true, or give the GPUs a rule with `mig: label`."
    if not any(gpu.mig and not gpu.vgpu_guest for gpu in gpus):
        remedy = "No GPU here can be partitioned, so remove the label."
    return [f"The label {ORDER_LABEL}={name} has no effect, because nothing on this node serves it. {remedy}"]


def lost_devices(gpu: Gpu, entries: Iterable[LedgerEntry]) -> list[LedgerEntry]:
    """The entries with a device that the GPU does not have, as after a reboot. On-demand ones make their own."""
    in_mig_mode = bool(gpu.mig and gpu.mig.enabled)

    def is_lost(grant: GrantedDevice) -> bool:
        if grant.ref.gpu_uuid != gpu.uuid or grant.on_demand or grant.admin:
            return False
        return not grant.ref.partition.find_on(gpu) if grant.ref.partition else in_mig_mode

    return [entry for entry in entries if any(map(is_lost, entry.distinct_grants))]


def holders_in_the_way(
    gpu: Gpu, steps: Steps, entries: Iterable[LedgerEntry], stranded: Sequence[LedgerEntry]
) -> list[LedgerEntry]:
    """All the GPU's holders, except where they and the layout would wait for each other.

    `stranded` have lost a device, and are known not to run. What they wait for is added even beside running pods.
    """
    refs = (ref for entry in stranded for ref in entry.refs if ref.gpu_uuid == gpu.uuid)
    awaited = {(ref.partition.profile_id, ref.partition.placement) for ref in refs if ref.partition}
    restores = any((each.profile_id, each.placement) in awaited for each in steps.create)
    if restores and not steps.destroy and steps.mode is None:
        return []
    return [each for each in entries if any(ref.gpu_uuid == gpu.uuid for ref in each.refs) and each not in stranded]
