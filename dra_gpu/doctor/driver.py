"""The NVIDIA driver: the kernel module, the libraries, the device nodes and the GPUs behind them."""

import os
from collections import Counter

from dra_gpu.core.gpu.bus import why_away
from dra_gpu.core.gpu.inventory import Fault
from dra_gpu.core.withdrawal import RESET_FAILED
from dra_gpu.doctor.facts import NodeFacts
from dra_gpu.doctor.findings import Outcomes, Skipped, failed, no_access, ok, skipped, warning
from dra_gpu.explain.withdrawals import described
from dra_gpu.node.cdi.hooks import choose_hook
from dra_gpu.node.cdi.nodes import CONTROL, UVM
from dra_gpu.node.gpu import host
from dra_gpu.node.gpu.discovery import NONE_ON_THE_BUS
from dra_gpu.node.gpu.examination import has_no_records, unread_health
from dra_gpu.node.gpu.reset_history import ResetHistory
from dra_gpu.node.gpu.state import UNIDENTIFIED

NO_KERNEL_DRIVER = "it needs the kernel driver."
NOT_NEEDED = "every GPU is bound to vfio-pci, so the node needs no NVIDIA driver."


def kernel_driver(facts: NodeFacts) -> Outcomes:
    machine = facts.machine
    if facts.kernel_version:
        yield ok(f"version {facts.kernel_version} is loaded.")
    elif facts.only_vfio:
        yield ok(NOT_NEEDED)
    elif platform := host.unsupported_platform(machine):
        yield failed(platform)
    elif not host.has_nvidia_gpu(machine):
        yield failed(f"{NONE_ON_THE_BUS} If it should have one, look for it with `lspci -d 10de:`.")
    elif (machine.sys / "module/nouveau").exists():
        yield failed("nouveau is loaded instead of NVIDIA's driver. Blacklist it in /etc/modprobe.d and reboot.")
    else:
        yield failed(
            "the node has an NVIDIA GPU, but the kernel module nvidia is not loaded. Install NVIDIA's driver, or run "
            "`modprobe nvidia` and read `dmesg` if that fails."
        )


def libraries(facts: NodeFacts) -> Outcomes:
    files = facts.driver_files
    if "mounts" in files:
        yield ok(f"{files['libraries']} of version {files['driver_version']} in {files['library_folders']}.")
    elif "nvml" in files and "driver_version" not in files and "problem" not in files:
        yield skipped(f"the name of {files['nvml']} does not tell its version, so the others cannot be looked for.")
    else:
        yield ok(NOT_NEEDED) if facts.only_vfio else failed(files["problem"])


def device_nodes(facts: NodeFacts) -> Outcomes:
    if facts.kernel_version is None:
        raise Skipped(NO_KERNEL_DRIVER)
    facts.device_nodes.control()
    facts.device_nodes.extras(facts.config.extras)
    if facts.missing_device_nodes:
        yield warning(
            f"the node lacks {', '.join(facts.missing_device_nodes)}. Run nvidia-smi as root on it to create them; "
            "only a runtime with CDI can do without."
        )
    else:
        yield ok(f"they are in {facts.device_nodes.root.on_host('/dev')}, and {UVM} is loaded.")


def gpus(facts: NodeFacts) -> Outcomes:
    control = facts.device_nodes.root.here(CONTROL)
    if control.exists() and not os.access(control, os.R_OK | os.W_OK):
        yield no_access(control)
        return
    if facts.why_closed:
        raise Skipped(facts.why_closed)
    state = facts.hardware
    if state is None:
        raise Skipped("NVML is opened only once the kernel driver, the libraries and the device nodes are in place.")
    if state.problem or state.inventory is None:
        yield failed(str(state.problem))
        return
    history, boot_id = ResetHistory(facts.settings.state_folder, lambda: None).get(), host.boot_id(facts.machine)
    failures = [found for gpu in state.inventory.gpus if (found := history.failure(gpu.uuid, boot_id))]
    faulty = {fault.gpu_uuid for fault in state.faults} | {failure.gpu_uuid for failure in failures}
    away = {gpu.uuid: cause for gpu in state.inventory.gpus if (cause := why_away(gpu))}
    yield from (skipped(f"NVML cannot check gpu-{facts.numbers[uuid]}. {cause}") for uuid, cause in away.items())
    if healthy := Counter(gpu.product_name for gpu in state.inventory.gpus if gpu.uuid not in {*faulty, *away}):
        listed, folder = (
            ", ".join(f"{count} {product}" for product, count in healthy.items()),
            facts.settings.state_folder,
        )
        if unread := unread_health(folder):
            yield skipped(f"NVML shows no fault on {listed}, but {unread}")
        elif has_no_records(folder):
            yield ok(f"NVML shows no fault on {listed}. It tells of no earlier XID, and dra-gpu has not watched here.")
        else:
            yield ok(f"no fault on {listed}.")
    names = {gpu.uuid: f"gpu-{facts.numbers[gpu.uuid]} ({gpu.uuid})" for gpu in state.inventory.gpus}
    for fault in state.faults:
        name = f"{'a partition of ' if fault.placement else ''}{names[fault.gpu_uuid]}"
        yield failed(f"{name} is out of service. {fault.message}")
    for failure in failures:
        yield failed(f"{names[failure.gpu_uuid]} is out of service, because its reset failed. {failure.message}")
    for reported in facts.report.get("gpus", ()):
        for each in reported.get("withdrawals", ()):
            if each["kind"] != RESET_FAILED:
                why = described(each).rstrip(".")
                yield warning(f"{reported['name']} takes no new pods, because {why}.")
    for uuid in sorted(({fault.gpu_uuid for fault in recorded_faults(facts)} & names.keys()) - {*faulty, *away}):
        yield warning(f"{names[uuid]} has recovered, and returns to service once dra-gpu has seen it stay healthy.")
    yield from (failed(text) if UNIDENTIFIED in text else warning(text) for text in state.warnings)


def recorded_faults(facts: NodeFacts) -> list[Fault]:
    return [fault for health in facts.stored_gpu_state().gpu_health.values() for fault in health.faults]


def persistence(facts: NodeFacts) -> Outcomes:
    known = facts.gpu_state
    modes = (
        {uuid: known.health(uuid).sample.persistent for uuid in known.gpus.keys() - known.away.keys()} if known else {}
    )
    if all(mode is None for mode in modes.values()):
        raise Skipped("no GPU reports its persistence mode.")
    if off := sorted(facts.numbers[uuid] for uuid, mode in modes.items() if mode is False):
        yield warning(
            f"persistence mode is off on {', '.join(f'gpu-{number}' for number in off)}, so error counts are lost "
            "when a GPU is closed, and a reset may have to be confirmed by hand. Run nvidia-persistenced on the node."
        )
    if silent := sorted(facts.numbers[uuid] for uuid, mode in modes.items() if mode is None):
        yield skipped(f"the persistence mode of {', '.join(f'gpu-{number}' for number in silent)} is unknown.")
    elif not off:
        yield ok("persistence mode is on.")


def hooks(facts: NodeFacts) -> Outcomes:
    choice = choose_hook(facts.host, facts.config.hooks)
    advice = "" if choice.program else " Only images that need the ld cache or CUDA forward compatibility miss them."
    yield ok(f"{choice.reason.rstrip('.')}.{advice}")
