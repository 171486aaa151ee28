"""Whether the GPUs that the rules offer to virtual machines can be passed through."""

from dra_gpu.core.gpu.bus import binding_trouble
from dra_gpu.core.resourceslice.allocatable import why_no_vfio
from dra_gpu.doctor.facts import NodeFacts
from dra_gpu.doctor.findings import Outcomes, failed, ok, warning
from dra_gpu.doctor.state import require_config, require_view
from dra_gpu.node.vfio.sysfs import Sysfs

STATES = {"host": "can be passed through", "boot": "was bound to vfio-pci by others, and stays so"}


def passthrough(facts: NodeFacts) -> Outcomes:
    if not (facts.bus or require_config(facts).offers_vfio):
        yield ok("the configuration offers no GPU to virtual machines.")
        return
    view, sysfs = require_view(facts)[1], Sysfs(facts.machine)
    for gpu in view.inventory.gpus:
        name, pci = f"gpu-{view.numbers[gpu.uuid]} ({gpu.pci_bus_id})", gpu.pci
        if trouble := binding_trouble(gpu):
            yield failed(trouble)
        elif pci and pci.binding not in STATES:
            yield ok(f"{name} is passed through by dra-gpu, so its health is unknown.")
        elif not view.policy(gpu.uuid).vfio:
            continue
        elif reason := why_no_vfio(gpu):
            yield failed(f"{name} is not offered to virtual machines, because {reason}")
        elif pci and pci.binding == "host" and not sysfs.driver_of(module := sysfs.module_for(pci.address)):
            yield warning(
                f"{name} needs the kernel module {module}, which is not loaded. dra-gpu loads it for the first claim; "
                f"run `modprobe {module}` on the node to see now whether that works."
            )
        elif pci:
            yield ok(f"{name} {STATES[pci.binding]}.")
