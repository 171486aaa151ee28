"""What `status` and `explain` say of GPUs that are off offer on purpose."""

from collections.abc import Iterator, Mapping

from dra_gpu.core.kube.orders import CORDON, orders
from dra_gpu.core.withdrawal import GPU_CORDONED, is_named
from dra_gpu.explain.findings import Cause, some
from dra_gpu.explain.snapshot import Json


def described(withdrawal: Json) -> str:
    lead = "it is cordoned" if withdrawal["kind"] == GPU_CORDONED else f"it is off offer ({withdrawal['kind']})"
    return f"{lead}: {withdrawal['message']}"


def withdrawn_cause(shortage: str, node: str, gpus: Mapping[str, Json]) -> Cause:
    """`gpus` has a withdrawal for each name."""
    why = some((f"{node}/{name}: {described(each).rstrip('.')}" for name, each in gpus.items()), 2, "; ")
    remedy = "Wait until that is over. `kubectl gpu status` shows it."
    if cordoned := [name for name, each in gpus.items() if each["kind"] == GPU_CORDONED]:
        remedy = f"Once its maintenance is over, run `kubectl gpu uncordon {node} {' '.join(cordoned)}`."
    return Cause("withdrawn", f"{shortage}. {why}.", remedy)


def unanswered_cordons(name: str, node: Json, report: Json) -> Iterator[str]:
    """A cordon that dra-gpu does not report keeps no pod away."""
    for order in orders(node.get("metadata", {}).get("annotations", {}), CORDON):
        named = (gpu for gpu in report.get("gpus", ()) if is_named(order.gpu, gpu["name"], gpu.get("uuid", "")))
        gpu: Json = next(named, {})
        if not gpu:
            yield (
                f"{order.gpu} is cordoned, but the node reports no such GPU. If it has been replaced, run "
                f"`kubectl gpu uncordon {name} {order.gpu}`."
            )
        elif all(each["kind"] != GPU_CORDONED for each in gpu.get("withdrawals", ())):
            yield (
                f"{gpu['name']} is cordoned, but dra-gpu has not confirmed that, so new pods may get it. "
                "Check that dra-gpu runs there, in a release after 0.1.0."
            )
