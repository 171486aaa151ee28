"""A short run by default. `make chaos` sets CHAOS_SEED, CHAOS_PODS and CHAOS_FAULTS."""

import os
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from random import Random

import pytest

from dra_gpu.node.gpu.reset_history import ResetHistory
from dra_gpu.sim import control
from dra_gpu.sim.store import Store
from tests.cluster.chaos.churn import Churn
from tests.cluster.chaos.faults import LAID_OUT, WEIGHTS, Faults, schedule
from tests.cluster.chaos.verifier import Verifier
from tests.cluster.manifests import claim_pod, legacy_pod, request
from tests.cluster.node import STATE_FOLDER
from tests.cluster.small_disk import SmallDisk
from tests.waiting import wait_for

SEED = int(os.environ.get("CHAOS_SEED", 1))
PODS = int(os.environ.get("CHAOS_PODS", 30))
FAULTS = int(os.environ.get("CHAOS_FAULTS", len(WEIGHTS)))
# Both APIs compete for the first twelve, of which claims partition four H100s and the label two. A T4 has four shares.
GPUS, WHOLE_GPUS = "h100:6,l40s:6,t4:2", 12
T4 = "device.attributes['gpu.nvidia.com'].productName.contains('T4')"
BY_LABEL = f"device.attributes['gpu.nvidia.com'].index in {list(LAID_OUT)}"
CONFIG, OTHER_CONFIG = (
    {
        "health": {"recoverySeconds": 0, "autoReset": True},
        "waitSeconds": seconds,
        "gpus": [
            {"select": T4, "shares": shares, "apis": ["dra"]},
            {"select": BY_LABEL, "mig": "label"},
            {"mig": "dynamic"},
        ],
    }
    for seconds, shares in ((4, 4), (2, 2))
)
RESIDENTS = ("gpu", "small", "share", "legacy")

pytestmark = pytest.mark.cluster(gates=["DRAPartitionableDevices"])


@pytest.fixture
def disk(cluster):
    with SmallDisk(cluster, STATE_FOLDER) as disk:
        yield disk


def test_no_gpu_is_given_out_twice_or_leaked_and_every_wait_ends(disk, start_driver, namespace, node, tmp_path):
    driver = start_driver(GPUS, CONFIG)
    control.set_persistence(driver.gpus, True)
    node.wait_allocatable(WHOLE_GPUS)
    hardware_before, devices_before, began = control.show(driver.gpus), node.devices(), time.monotonic()
    verifier = Verifier(tmp_path / "verifier", driver.gpus)
    churn = Churn(namespace, verifier, Random(f"pods {SEED}"))
    residents = [
        namespace.run(churn.manifest(f"resident-{pod_type}", pod_type, 10**6, restart="Always"))
        for pod_type in RESIDENTS
    ]
    spared = {minor for resident in residents for minor in namespace.gpus_in(resident)}
    assert not spared.issuperset(LAID_OUT)
    faults = Faults(driver, node, disk, verifier, Random(f"faults {SEED}"), spared, (CONFIG, OTHER_CONFIG))

    run(churn, faults, verifier)

    verifier.read()
    print(f"\nSeed {SEED}, {time.monotonic() - began:.0f} s. {progress(churn, faults)}")
    print(f"Pods: {dict(churn.ran)}\nFaults: {dict(faults.done)}\nCut short: {churn.disturbed()}")
    told = Counter(event.partition(":")[0] for event in namespace.events() if event.startswith(("GPU", "Preempted")))
    print(f"Events: {dict(told)}\nLongest wait: {churn.waits.longest:.0f} s. Nudges: {churn.waits.nudges}")
    attempts = ResetHistory(disk.folder, lambda: None).get().attempts
    print(f"Resets: {dict(Counter(('ordered ' if each.order else 'automatic ') + each.outcome for each in attempts))}")
    print(f"Layouts: {Counter(each.partition(':')[0] for each in node.events() if each.startswith('MIGLayout'))}")
    print(f"Never able to start: {sorted(churn.given_up)}")
    assert not verifier.findings
    assert not churn.wrongly_deleted(faults)
    rescheduled = namespace.items("events", fieldSelector="reason=GPURescheduled")
    assert not [event for event in rescheduled if not event["involvedObject"]["name"].startswith("job-")]
    assert not [name for name in churn.disturbed() if not faults.cut_short(verifier.started_at[name])]
    assert not churn.never_ran()
    for before in residents:
        name = before["metadata"]["name"]
        assert containers(namespace.pod(name)) == containers(before)
        namespace.delete(name)
        verifier.read()
        assert (verifier.reported[name, "started"], verifier.reported[name, "stopped"], verifier.findings) == (1, 1, [])

    node.ask_for_layout("all-disabled")
    namespace.empty(seconds=180)
    node.wait_layout("all-disabled", "success")
    wait_for(lambda: not list(disk.folder.glob("ledger/*.holder")), "every ledger entry to go")
    assert not node.cdi_specs() and not list(node.cdi_folder.glob(".dra-gpu/*.holder"))
    assert control.show(driver.gpus) == hardware_before
    assert all(board.persistence for board in Store(driver.gpus).node().boards)
    wait_for(lambda: all(each["status"] == "False" for each in node.conditions().values()), "the conditions to clear")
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


def run(churn, faults, verifier):
    """The faults are spread evenly over the pods. Pods keep coming until the last fault is over."""
    failed = threading.Event()

    def inject_all():
        for number, kind in enumerate(schedule(Random(f"schedule {SEED}"), FAULTS), 1):
            while churn.ran.total() < number * PODS / (FAULTS + 1) or not faults.inject(kind):
                if failed.wait(0.2):
                    return
                faults.reset_idle_gpus()
            print(f"{time.strftime('%X')} {kind}. {progress(churn, faults)}", flush=True)
        while faults.broken_gpus and not failed.wait(0.2):
            faults.reset_idle_gpus()

    with ThreadPoolExecutor(1) as thread:
        injecting = thread.submit(inject_all)
        try:
            while (keep_going := churn.ran.total() < PODS or not injecting.done()) or churn.remaining:
                churn.step(keep_going, faults)
                assert not verifier.findings
                if injecting.done():
                    injecting.result()
                time.sleep(0.4)
        finally:
            failed.set()
            churn.remove_static_pods()


def containers(pod):
    return [(each["containerID"], each["restartCount"], each["state"]) for each in pod["status"]["containerStatuses"]]


def progress(churn, faults):
    return f"{churn.ran.total()} pods ran, {len(churn.refused)} were refused by kubelet; {faults.done.total()} faults."
