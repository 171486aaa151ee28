"""A short run by default. `make chaos` sets CHAOS_SEED, CHAOS_PODS and CHAOS_FAULTS."""

import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from random import Random

import pytest

from dra_gpu.sim import control
from tests.cluster.chaos.churn import Churn
from tests.cluster.chaos.faults import WEIGHTS, Faults, schedule
from tests.cluster.chaos.judge import Judge
from tests.cluster.manifests import claim_pod, legacy_pod, request
from tests.cluster.node import STATE_FOLDER
from tests.cluster.small_disk import SmallDisk
from tests.waiting import wait_for

SEED = int(os.environ.get("CHAOS_SEED", 1))
PODS = int(os.environ.get("CHAOS_PODS", 30))
FAULTS = int(os.environ.get("CHAOS_FAULTS", len(WEIGHTS)))
# Both APIs compete for the first twelve, of which claims also partition the H100s. A T4 has four shares.
GPUS, WHOLE_GPUS = "h100:4,l40s:8,t4:2", 12
T4 = "device.attributes['gpu.nvidia.com'].productName.contains('T4')"
CONFIG = {
    "health": {"recoverySeconds": 0},
    "gpus": [{"select": T4, "shares": 4, "apis": ["dra"]}, {"mig": "dynamic"}],
}
RESIDENTS = ("gpu", "small", "share", "legacy")

pytestmark = pytest.mark.cluster(gates=["DRAPartitionableDevices"])


@pytest.fixture
def disk(cluster):
    with SmallDisk(cluster, STATE_FOLDER) as disk:
        yield disk


def test_no_gpu_is_given_out_twice_or_leaked_whatever_happens(disk, start_driver, namespace, node, tmp_path):
    driver = start_driver(GPUS, CONFIG)
    node.wait_allocatable(WHOLE_GPUS)
    hardware_before, devices_before, began = control.show(driver.gpus), node.devices(), time.monotonic()
    judge = Judge(tmp_path / "judge", driver.gpus)
    churn = Churn(namespace, judge, Random(f"pods {SEED}"))
    # Always: an older pod that loses a race waits behind a claim whose pod looks as if it will finish.
    residents = [namespace.run(churn.manifest(f"resident-{sort}", sort, 10**6, restart="Always")) for sort in RESIDENTS]
    spared = {minor for resident in residents for minor in namespace.gpus_in(resident)}
    faults = Faults(driver, node, disk, judge, Random(f"faults {SEED}"), spared)

    run(churn, faults, judge)

    judge.read()
    print(f"\nSeed {SEED}, {time.monotonic() - began:.0f} s. {progress(churn, faults)}")
    print(f"Pods: {dict(churn.ran)}\nFaults: {dict(faults.done)}\nCut short: {churn.disturbed()}")
    assert not judge.findings
    assert not [name for name in churn.disturbed() if not faults.cut_short(judge.started_at[name])]
    assert not churn.never_ran()
    for before in residents:
        name = before["metadata"]["name"]
        assert containers(namespace.pod(name)) == containers(before)
        namespace.delete(name)
        judge.read()
        assert (judge.said[name, "started"], judge.said[name, "stopped"], judge.findings) == (1, 1, [])

    namespace.empty(seconds=180)
    wait_for(lambda: not list(disk.folder.glob("ledger/*.holder")), "every record to go")
    assert not node.cdi_specs() and not list(node.cdi_folder.glob(".dra-gpu/*.holder"))
    assert control.show(driver.gpus) == hardware_before
    wait_for(lambda: node.devices() == devices_before, "every device to be offered again")
    for manifest in (
        legacy_pod("all-legacy", WHOLE_GPUS),
        claim_pod("all-claimed", request(count=WHOLE_GPUS, where=f"!{T4}")),
    ):
        node.wait_allocatable(WHOLE_GPUS)
        everything = namespace.run(manifest)
        assert namespace.gpus_in(everything) == list(range(WHOLE_GPUS))
        namespace.delete(everything)
    assert "Traceback" not in driver.log()


def run(churn, faults, judge):
    """The faults are spread evenly over the pods. Pods keep coming until the last fault is over."""
    failed = threading.Event()

    def inflict_all():
        for number, kind in enumerate(schedule(Random(f"schedule {SEED}"), FAULTS), 1):
            while churn.ran.total() < number * PODS / (FAULTS + 1) or not faults.inflict(kind):
                if failed.wait(0.2):
                    return
                faults.reset_idle_gpus()
            print(f"{time.strftime('%X')} {kind}. {progress(churn, faults)}", flush=True)
        while faults.broken_gpus and not failed.wait(0.2):
            faults.reset_idle_gpus()

    with ThreadPoolExecutor(1) as thread:
        inflicting = thread.submit(inflict_all)
        try:
            while (keep_going := churn.ran.total() < PODS or not inflicting.done()) or churn.remaining:
                churn.step(keep_going)
                assert not judge.findings
                if inflicting.done():
                    inflicting.result()
                time.sleep(0.4)
        finally:
            failed.set()


def containers(pod):
    return [(each["containerID"], each["restartCount"], each["state"]) for each in pod["status"]["containerStatuses"]]


def progress(churn, faults):
    return f"{churn.ran.total()} pods ran, {len(churn.refused)} were refused by kubelet; {faults.done.total()} faults."
