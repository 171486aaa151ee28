"""Withdraws the GPUs that `make-room` keeps for a pod, and offers them again when it stops renewing its orders."""

from collections.abc import Sequence
from dataclasses import dataclass

from dra_gpu.core.kube.keep import keep_orders, seconds_left, withdrawal_for
from dra_gpu.core.kube.orders import Order
from dra_gpu.core.withdrawal import Withdrawal
from dra_gpu.kube.objects import NodeInformer
from dra_gpu.reconcile import Clock, Notifier


@dataclass
class KeptGpus:
    _node: NodeInformer
    _notifier: Notifier
    _clock: Clock
    _announced: Sequence[Withdrawal] = ()

    def withdrawals(self) -> Sequence[Withdrawal]:
        return tuple(map(withdrawal_for, self._in_force()))

    def reconcile(self) -> float | None:
        """An order ends without any change to the Node, so nothing else would wake the other loops."""
        in_force = self._in_force()
        if (withdrawals := tuple(map(withdrawal_for, in_force))) != self._announced:
            self._announced = withdrawals
            self._notifier.notify()
        return min(in_force.values(), default=None)

    def _in_force(self) -> dict[Order, float]:
        found = keep_orders(node.annotations) if (node := self._node.get()) else ()
        return {order: left for order in found if (left := seconds_left(order, self._clock.time()))}
