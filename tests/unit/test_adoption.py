from dataclasses import replace

from dra_gpu.broker import Broker
from dra_gpu.core.holdings import Change, Grant, Holding
from dra_gpu.core.portions import Portion
from dra_gpu.node.ledger import Ledger
from dra_gpu.node.locks import Locks
from dra_gpu.node.specs import Specs


def test_a_lost_record_comes_back_from_its_copy_even_if_the_api_server_is_asked_first(tmp_path):
    ledger, specs = Ledger(tmp_path / "ledger"), Specs(tmp_path / "cdi")
    from_the_api = Holding("uid", "dra", "active", (Grant("gpu-0", Portion("GPU-0")),))
    lost = replace(from_the_api, changes=(Change("GPU-0", "time-slice", "Default"),), boot_id="boot")
    specs.keep_copy(lost)

    Broker(ledger, Locks(tmp_path / "locks"), specs, fitter=None).adopt(from_the_api)
    assert ledger.read() == (lost,)
