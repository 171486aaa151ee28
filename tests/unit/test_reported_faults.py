"""Scenarios from public bug reports that no test of one module covers."""

import pytest

from dra_gpu import DRIVER_NAME
from dra_gpu.cel.selector import Evaluation, Selector
from dra_gpu.core.errors import InputError
from dra_gpu.core.resourceslice.desired_slices import desired_slices
from dra_gpu.core.view import Features
from dra_gpu.sim import control
from dra_gpu.sim.models import MODELS
from tests.unit.gpus import node
from tests.waiting import wait_for


def test_a_pending_mig_mode_is_reported_and_the_gpu_described_as_it_is(rig):
    control.set_virtualization(rig.create("a100-80gb:1").sim, 0, "passthrough")
    with pytest.raises(InputError, match="virtual machine"):
        control.mig(rig.sim, 0, [])
    state = rig.start().state()
    assert state.warnings == (f"MIG mode on {rig.uuids[0]} will be on after its next reset.",)
    assert (rig.gpu(0).mig.enabled, state.faults) == (False, ())


def test_xid_119_ends_when_the_nvidia_driver_stops_asking_for_a_reset_and_a_probe_sees_it(rig):
    rig.create("h100:2").start()
    rig.until_watched(0)
    control.xid(rig.sim, 0, 119)
    rig.until_faults({0: {"xid", "reset-required"}})
    control.fail(rig.sim, "UNKNOWN", gpu=0)
    control.set_recovery_action(rig.sim, 0, 0)
    wait_for(lambda: "unreadable" in rig.faults()[0], "a failed probe")
    assert "xid" in rig.faults()[0]
    control.clear_faults(rig.sim)
    rig.until_faults({})


def test_application_xids_are_counted_and_hardware_xids_take_their_gpu(rig):
    hardware = rig.create("h100:4").start()
    rig.hold(0)  # on an idle node the first fault closes all GPUs, and the later XIDs are missed
    rig.until_watched(0, 1, 2, 3)
    harmless = (13, 31, 43, 69, 94)
    for xid in harmless:
        control.xid(rig.sim, 0, xid)
    for minor, xid in enumerate((48, 79, 95), start=1):
        control.xid(rig.sim, minor, xid)
    wait_for(lambda: all(hardware.xid_counts().get((rig.uuids[0], xid)) for xid in harmless), "the counts")
    wait_for(lambda: {fault.xid for fault in hardware.state().faults} >= {48, 79, 95}, "the faults")
    assert all(fault.gpu_uuid != rig.uuids[0] for state in rig.seen for fault in state.faults)


# Users keep selectors like these in their manifests, so every release must publish what they read.
STORED_SELECTORS = [
    "A.type == 'gpu' && A.index == 0 && A.minor == 0 && A.uuid.startsWith('GPU-')",
    "A.productName.lowerAscii().matches('^(nvidia|tesla)') && A.brand != '' && A.architecture != ''",
    "A.cudaComputeCapability.compareTo(semver('7.5.0')) >= 0",
    "A.driverVersion.isGreaterThan(semver('550.0.0')) && A.cudaDriverVersion.major() >= 12",
    "device.attributes['resource.kubernetes.io'].pcieRoot.startsWith('pci')",
    "!has(C.memory) || C.memory.compareTo(quantity('8Gi')) > 0",
]


@pytest.mark.parametrize("model", MODELS)
def test_stored_selectors_match_every_model(model):
    (published,) = desired_slices(node(model), Features(), "node")
    (device,) = published["devices"]
    for text in STORED_SELECTORS:
        spelt_out = text.replace("A.", f"device.attributes['{DRIVER_NAME}'].")
        selector = Selector(spelt_out.replace("C.", f"device.capacity['{DRIVER_NAME}']."))
        assert selector.evaluate(DRIVER_NAME, device) == Evaluation("match"), text
