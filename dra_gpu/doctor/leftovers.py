"""State that other tools have left on the node and its GPUs."""

from collections.abc import Sequence

from dra_gpu.cel.gpu_rules import policies
from dra_gpu.core.errors import InputError, TemporaryError
from dra_gpu.core.gpu.bus import why_away
from dra_gpu.core.gpu.inventory import Gpu
from dra_gpu.core.gpu.leftovers import Observed, leftovers
from dra_gpu.core.ledger.changes import live_changes, without_our_changes
from dra_gpu.core.ledger.entries import LedgerEntry
from dra_gpu.doctor.facts import NodeFacts, require_access
from dra_gpu.doctor.findings import Outcome, Outcomes, Skipped, ok, skipped, warning
from dra_gpu.doctor.state import read_records
from dra_gpu.node.files import status_of
from dra_gpu.node.gpu.child import Child, RequestError
from dra_gpu.node.gpu.host import boot_id
from dra_gpu.node.gpu.time_slice import get_time_slice
from dra_gpu.node.ledger.store import COMPLETE
from dra_gpu.node.leftovers import node_leftovers
from dra_gpu.node.nvml.protocol import Limits, Target


def other_tools(facts: NodeFacts) -> Outcomes:
    state = facts.hardware
    if state is None or state.inventory is None or state.problem:
        raise Skipped("it needs the GPUs.")
    require_access(facts.settings.state_folder, facts.ledger_folder)  # or our own settings would be reported
    entries = list(read_records(facts)[0].values())
    found = node_leftovers(
        facts.machine, facts.settings.state_folder / "mps", {entry.id for entry in entries}, state.inventory.gpus
    )
    outcomes = list(map(warning, found))
    boot = boot_id(facts.machine)
    inventory = without_our_changes(state.inventory, entries, boot)
    try:
        by_gpu, _ = policies(facts.config, inventory, facts.numbers)
    except InputError as error:
        raise Skipped("the configuration's rules, which may exclude GPUs, fail on them.") from error
    limits = Limits()
    child = Child(facts.machine.nvml_command, limits, lambda child, notification: None)
    try:
        for actual, gpu in zip(state.inventory.gpus, inventory.gpus, strict=True):
            name = f"gpu-{facts.numbers[gpu.uuid]}"
            if by_gpu[gpu.uuid].exclude or why_away(gpu):
                continue
            if any(fault.failed and fault.gpu_uuid == gpu.uuid for fault in state.faults):
                outcomes.append(skipped(f"{name} ({gpu.uuid}) has failed, so it was not asked."))
                continue
            observed, unread = _observe(facts, child, actual, entries)
            changes = live_changes([*entries, *read_records(facts)[0].values()], boot)  # a pod may just have come
            outcomes += [*map(warning, leftovers(name, gpu, by_gpu[gpu.uuid], observed, changes)), *unread]
    finally:
        child.kill()
        child.wait(limits.poll)
    yield from outcomes or [ok("no other tool's compute mode, time slice or MPS daemon was found.")]


def _observe(
    facts: NodeFacts, child: Child, gpu: Gpu, entries: Sequence[LedgerEntry]
) -> tuple[Observed, list[Outcome]]:
    """Also returns what could not be read."""
    target, is_whole = Target(gpu.index, gpu.uuid, gpu.pci_bus_id), not (gpu.mig and gpu.mig.enabled)
    mode, interval, busy, unread = None, None, None, []
    try:
        mode = str(child.result(child.ask("compute_mode", target))) if is_whole else None
        if status_of(facts.ledger_folder / COMPLETE) and all(gpu.uuid not in entry.gpu_uuids for entry in entries):
            busy = bool(child.result(child.ask("busy", target, None)))
    except RequestError as error:
        unread.append(skipped(f"NVML does not tell the compute mode or the processes of {gpu.uuid}: {error}."))
    try:
        interval = get_time_slice(facts.machine, gpu.uuid) if is_whole else None
    except InputError:
        pass  # this GPU has no such setting
    except TemporaryError as error:
        unread.append(skipped(f"the time slice of {gpu.uuid} is unknown: {error}"))
    return Observed(mode, interval, busy), unread
