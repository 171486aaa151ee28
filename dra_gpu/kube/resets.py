"""Orders the reset of a GPU, and waits for the answer of dra-gpu on its node."""

import contextlib
import math
import secrets
from collections.abc import Callable

from dra_gpu.core.errors import DraGpuError, TemporaryError
from dra_gpu.core.kube.orders import Order
from dra_gpu.core.kube.reset_orders import DONE, LONGEST_WAIT_SECONDS, RESET, RUNNING, Answer, read_answers
from dra_gpu.kube.client import ApiError, Client
from dra_gpu.kube.cordons import ANSWER_SECONDS, POLL_SECONDS
from dra_gpu.kube.orders import GpuNode, NamedGpu, read_node, write_orders
from dra_gpu.reconcile import Clock

EVENTS = "The node's Events give the result."


def reset(
    client: Client, node: GpuNode, gpu: NamedGpu, seconds: float, say: Callable[[str], None], clock: Clock
) -> None:
    """Raises unless the GPU was reset and passed its check. However it ends, the order is taken back."""
    earlier = node.orders_for(RESET, gpu)
    for old in earlier:
        answer = _answer(node, old)
        if answer and not answer.is_final and clock.time() < (old.expires or 0):
            raise TemporaryError(f"a reset of {node.name}/{gpu.name} has been ordered already. {EVENTS}")
    expires = math.ceil(clock.time() + min(seconds, LONGEST_WAIT_SECONDS))
    order = Order(RESET, gpu.uuid, id=secrets.token_hex(8), expires=expires)
    write_orders(client, node, [order], earlier)
    try:
        answer = _wait(client, node.name, gpu, order, seconds, say, clock)
    finally:
        with contextlib.suppress(DraGpuError):  # then it expires
            if order in (latest := read_node(client, node.name)).orders_for(RESET, gpu):
                write_orders(client, latest, remove=[order])
    subject = f"{node.name}/{gpu.name}"
    if answer is None:
        raise TemporaryError(
            f"dra-gpu on {node.name} has not answered, so the order to reset {gpu.name} is taken back. "
            "`kubectl gpu status` shows whether it runs there. Release 0.1.0 ignores such orders."
        )
    if answer.state == RUNNING:
        raise TemporaryError(f"the time is up, but the reset of {subject} has begun and goes on. {EVENTS}")
    if not answer.is_final:
        raise TemporaryError(f"the reset of {subject} has not begun in time, and is taken back. {answer.message}")
    if answer.state != DONE:
        verdict = "was not reset" if answer.state in ("declined", "refused", "in-use") else "may be unusable"
        raise TemporaryError(f"{subject} {verdict}. {answer.message}")


def _wait(
    client: Client, name: str, gpu: NamedGpu, order: Order, seconds: float, say: Callable[[str], None], clock: Clock
) -> Answer | None:
    began, answer = clock.monotonic(), None
    while clock.monotonic() - began < (seconds if answer else min(seconds, ANSWER_SECONDS)):
        clock.sleep(POLL_SECONDS)
        try:
            node = read_node(client, name)
        except ApiError as error:
            if not error.is_transient:
                raise
            continue
        if (latest := _answer(node, order)) and latest.is_final:
            return latest
        if order not in node.orders_for(RESET, gpu):
            raise TemporaryError(f"somebody has removed the order. A reset that has begun goes on. {EVENTS}")
        if latest and latest != answer and (latest.message or latest.state == RUNNING):
            say(f"resetting {name}/{gpu.name}" if latest.state == RUNNING else f"waiting: {latest.message}")
        answer = latest or answer
    return answer


def _answer(node: GpuNode, order: Order) -> Answer | None:
    answer = read_answers(node.annotations).get(order.gpu)
    return answer if answer and answer.id == order.id else None
