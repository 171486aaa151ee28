"""The orders by which `make-room` keeps GPUs for one pod. They are apart from cordons, and end by themselves."""

from collections.abc import Mapping

from dra_gpu.core.kube.orders import Order, orders
from dra_gpu.core.withdrawal import GPU_KEPT, KEPT_FOR_LEGACY, Withdrawal

# The first takes a GPU from both APIs. The second offers it to legacy pods alone. An order's reason is the pod's UID.
KEEP, KEEP_FOR_LEGACY = "keep", "keep-for-legacy"
KINDS = {KEEP: GPU_KEPT, KEEP_FOR_LEGACY: KEPT_FOR_LEGACY}
LEASE_SECONDS = 60
# An order that would last longer is ignored, so no wrong clock or value can keep a GPU for more.
LONGEST_SECONDS = 2 * LEASE_SECONDS


def keep_orders(annotations: Mapping[str, str]) -> list[Order]:
    return [order for verb in KINDS for order in orders(annotations, verb)]


def seconds_left(order: Order, now: float) -> float:
    """0 unless the order is in force."""
    return order.expires - now if order.expires is not None and now < order.expires <= now + LONGEST_SECONDS else 0


def withdrawal_for(order: Order) -> Withdrawal:
    """It is the same after a renewal, and so stays settled."""
    message = f"make-room keeps it for the pod with UID {order.reason}"
    return Withdrawal(order.gpu, KINDS[order.verb], message, order.id, closes=False)
