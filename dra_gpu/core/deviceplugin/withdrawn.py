"""Keeps a withdrawn device from passing from its last legacy pod to the next."""

from collections.abc import Iterable, Mapping, Sequence

from dra_gpu.core.deviceplugin.replicas import LegacyDevice
from dra_gpu.core.errors import TemporaryError
from dra_gpu.core.kube.objects import Pod
from dra_gpu.core.ledger.entries import LedgerEntry


def refuse_inheritance(
    devices: Sequence[LegacyDevice], entries: Iterable[LedgerEntry], pods: Mapping[str, Pod]
) -> None:
    """An ID is Healthy while its pod uses it, and after a force-delete the next pod can arrive before our new list.

    `entries` includes those that were just released. The containers of a pod that is being admitted may share an ID.
    """
    withdrawn = {device.id for device in devices if device.withdrawn}
    for entry in entries if withdrawn else ():
        is_arriving = all((pod := pods.get(uid)) and not (pod.admitted or pod.started) for uid in entry.pods)
        ids = (each for group in entry.groups for each in withdrawn & group.ids)
        if entry.api == "legacy" and not is_arriving and (device_id := next(ids, None)):
            raise TemporaryError(
                f"{device_id} is cordoned, tainted or under maintenance, and its last pod ended while this one was "
                "being scheduled. The pod's controller will replace it; create a bare pod again."
            )
