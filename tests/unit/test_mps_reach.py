import pytest

from dra_gpu.core.holdings import Grant, Holding
from dra_gpu.core.mps_reach import out_of_reach
from dra_gpu.core.pods import Container, Pod
from dra_gpu.core.portions import Portion
from dra_gpu.core.sharing import Mps, Sharing


def grant(request, daemon=None, admin=False):
    return Grant(request, Portion(request), request, admin, sharing=Sharing(mps=daemon and Mps(daemon)))


HOLDINGS = [
    Holding("1", "dra", "active", (grant("a/big", "one"), grant("b", "one"), grant("c")), name="mixed", pods=("pod",)),
    Holding("2", "dra", "active", (grant("d", "two"),), name="other", pods=("pod",)),
    Holding("3", "dra", "active", (grant("e", admin=True),), name="admin", pods=("pod",)),
    Holding("4", "dra", "active", (grant("f", "three"),), name="namesake", pods=("a stranger",)),
]


@pytest.mark.parametrize(
    ("uses", "warned"),
    [
        ("mixed", True),
        ("mixed:a mixed:b", False),
        ("mixed:c", False),
        ("mixed:a other", True),
        ("mixed:c other", True),
        ("other admin", False),
        ("other namesake", False),
    ],
)
def test_a_container_is_warned_if_its_devices_are_not_under_one_daemon(uses, warned):
    claims = tuple(use.partition(":")[::2] for use in uses.split())
    pod = Pod("pod", "default", "pod", containers=(Container("main", claims=claims),))
    assert ["container main" in warning for warning in out_of_reach(pod, HOLDINGS)] == [True] * warned
