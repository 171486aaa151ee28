"""Make the ledger whole. A first start, a takeover and a damaged ledger all come this way."""

import structlog

from dra_gpu.agent.claims import Claims
from dra_gpu.agent.legacy_pods import LegacyPods
from dra_gpu.agent.parts import Parts
from dra_gpu.agent.reports import report_double_holding

log = structlog.get_logger()


class Recovery:
    def __init__(self, parts: Parts, claims: Claims, legacy_pods: LegacyPods) -> None:
        self._parts, self._claims, self._legacy_pods = parts, claims, legacy_pods
        self._was_complete = False

    def step(self) -> None:
        """From the source that proves most to the one that proves least: specs, kubelet, the API server."""
        parts = self._parts
        if parts.ledger.is_complete():
            self._was_complete = True
            return
        if self._was_complete and not parts.ledger.folder.exists():
            message = f"The ledger in {parts.ledger.folder} has been removed. The driver rebuilds it by itself."
            parts.events.on_node("LedgerDamaged", message)
        picture = parts.observer.look()
        if picture is None or parts.pods.by_uid is None:
            return
        if not picture.view.inventory.gpus:
            return  # the holders' devices cannot be told until the GPUs are known
        damage_count = parts.ledger.damage_count
        for found in list(parts.specs.recorded()):
            report_double_holding(parts.events, found, parts.broker.adopt(found))
        self._legacy_pods.adopt_running()
        self._claims.adopt_running(list(parts.pods.read_afresh().values()))
        parts.specs.tidy()
        parts.ledger.mark_complete(damage_count)
        holders = len(parts.ledger.read())
        log.info("the ledger is complete", holders=holders)
        if holders or damage_count or self._was_complete:
            parts.events.on_node("LedgerRebuilt", f"The ledger is complete again; holders: {holders}.", "Normal")
        parts.changes.announce()
