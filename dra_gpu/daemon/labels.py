"""Keeps the Node's labels and its status annotation up to date."""

from dra_gpu.core.kube.labels import PREFIX, is_ours, mixed_models, node_labels
from dra_gpu.core.kube.node_status import ANNOTATION, status_annotation
from dra_gpu.daemon.state import NodeState
from dra_gpu.kube.objects import NodeInformer
from dra_gpu.node.files import HostError, read_text
from dra_gpu.node.machine import Machine


def label_node(state: NodeState, node_informer: NodeInformer, machine: Machine, *, in_pod: bool) -> None:
    node, snapshot = node_informer.get(), state.snapshot()
    if node is None or snapshot is None or state.other_driver:
        return
    config, nvidia_present = snapshot.config, snapshot.hardware.nvidia_present
    labels: dict[str, str | None] = {}
    # Labels stay while the NVIDIA driver is being upgraded: they are wrong only once the GPUs are gone.
    if config.write_labels and (snapshot.view.inventory.gpus or not nvidia_present):
        try:
            machine_type = read_text(config.machine_type_file or machine.sys / "class/dmi/id/product_name")
        except HostError:
            machine_type = node.labels.get(f"{PREFIX}gpu.machine", "")
        desired = node_labels(snapshot.view, config, machine_type[:256].strip())
        labels = dict.fromkeys(filter(is_ours, node.labels.keys() - desired.keys()))
        labels |= {key: value for key, value in desired.items() if node.labels.get(key) != value}
    problem = next(iter(state.problems()), None)
    status = None
    if nvidia_present:
        warnings = (*snapshot.hardware.warnings, *mixed_models(snapshot.view, config), *snapshot.warnings)
        status = status_annotation(
            snapshot.claims_view,
            config,
            problem,
            (*state.upgrade_problems, *state.layout_problems, *warnings),
            snapshot.queue,
            in_pod=in_pod,
            features=snapshot.features,
            obstacles=snapshot.obstacles,
            settled=state.settled,
        )
    if labels or node.annotations.get(ANNOTATION) != status:
        node_informer.patch_metadata(labels, {ANNOTATION: status})
