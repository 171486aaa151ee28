"""Make the ledger whole. A first start, a takeover and a damaged ledger all come this way."""

import structlog

from dra_gpu.agent.claims import Claims
from dra_gpu.agent.legacy_pods import LegacyPods
from dra_gpu.agent.parts import Parts
from dra_gpu.agent.reports import report, report_double_holding
from dra_gpu.agent.takeover import Takeover

log = structlog.get_logger()


class Recovery:
    def __init__(self, parts: Parts, claims: Claims, legacy_pods: LegacyPods, takeover: Takeover) -> None:
        self._parts, self._claims, self._legacy_pods, self._takeover = parts, claims, legacy_pods, takeover
        self._was_complete = False

    def step(self) -> None:
        """From the source that proves most to the one that proves least: copies, checkpoints, the API server."""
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
        pods = list(parts.pods.read_afresh().values())
        self._takeover.adopt_claims(pods)
        self._claims.adopt_running(pods)
        parts.specs.tidy()
        parts.ledger.mark_complete(damage_count)
        holdings = parts.ledger.read()
        holders, theirs = len(holdings), sum(holding.injection == "foreign" for holding in holdings)
        log.info("the ledger is complete", holders=holders)
        if theirs:
            message = f"Claims and containers that keep the GPUs which an earlier driver gave them: {theirs}."
            report(parts.events, "TookOver", message, "Normal")
        if holders > theirs or damage_count or self._was_complete:
            parts.events.on_node("LedgerRebuilt", f"The ledger is complete again; holders: {holders}.", "Normal")
        parts.changes.announce()
