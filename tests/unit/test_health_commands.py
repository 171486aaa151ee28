"""What `confirm-reset`, `doctor` and `inspect` make of the faults that a daemon has stored, and of its overrides."""

import json
import re

import pytest
from click.testing import CliRunner

from dra_gpu.cli import group
from dra_gpu.core.errors import InputError, TemporaryError
from dra_gpu.core.gpu.health import HealthRules
from dra_gpu.sim import control
from tests.simulated_hardware import Rig


@pytest.fixture
def rig(tmp_path):
    rig = Rig(tmp_path).create("h100:4")
    rig.state_dir = tmp_path / "gpu.nvidia.com"
    yield rig
    rig.stop()


def dra_gpu(rig, *words, **variables):
    folder = rig.state_dir.parent
    places = ("KUBECONFIG", "CDI_ROOT", "HOST_ROOT", "DEVICE_PLUGIN_DIRECTORY", "KUBELET_REGISTRAR_DIRECTORY_PATH")
    environment = dict.fromkeys((*places, "POD_RESOURCES_SOCKET"), str(folder / "nothing")) | variables
    environment |= {"KUBELET_PLUGINS_DIRECTORY_PATH": str(folder), "KUBERNETES_SERVICE_HOST": None}
    return CliRunner().invoke(group, [*words, "--simulate", str(rig.sim)], env=environment, catch_exceptions=False)


def doctor(rig, **variables):
    """The status of each GPU that it names."""
    findings = json.loads(dra_gpu(rig, "doctor", "-o", "json", **variables).stdout)["findings"]
    named = ((n, each) for each in findings for n in range(4) if f"gpu-{n} (" in each["message"])
    return {n: each["status"] for n, each in named if each["check"] == "gpus"}


def store_xids(rig, *xids, kinds):
    rig.start().set_rules(HealthRules(fatal_xids=frozenset({13})))
    rig.hold(3)  # on an idle node the first fault closes all GPUs, and the later XIDs are missed
    rig.until_watched(*range(len(xids)))
    for minor, xid in enumerate(xids):
        control.xid(rig.sim, minor, xid)
    rig.until_faults(kinds)
    rig.stop()


def test_confirm_reset_ends_only_a_fault_that_the_gpu_no_longer_shows(rig):
    with pytest.raises(InputError, match="keeps no state"):
        dra_gpu(rig, "confirm-reset", "gpu-0")
    store_xids(rig, 54, 119, 54, kinds={0: {"xid"}, 1: {"xid", "reset-required"}, 2: {"xid"}})
    before = (rig.state_dir / "health.json").read_bytes()
    with pytest.raises(TemporaryError, match=r"does not look reset.*asks for a reset"):
        dra_gpu(rig, "confirm-reset", "gpu-1")
    with pytest.raises(InputError, match=r"no GPU 'gpu-9\\x1b'"):
        dra_gpu(rig, "confirm-reset", "gpu-9\x1b")
    assert "nothing was changed" in dra_gpu(rig, "confirm-reset", "gpu-3").stdout
    assert (rig.state_dir / "health.json").read_bytes() == before

    assert "is recorded" in dra_gpu(rig, "confirm-reset", rig.uuids[0]).stdout
    rig.start()
    assert rig.faults() == {1: {"xid", "reset-required"}, 2: {"xid"}}


def test_confirm_reset_refuses_a_lost_gpu_and_a_memory_error_whose_remap_is_pending(rig):
    control.fail(rig.sim, "NOT_SUPPORTED", call="nvmlDeviceGetFieldValues")
    control.xid(rig.sim, 0, 63)
    control.add_process(rig.sim, 0, 1)
    control.set_persistence(rig.sim, True)
    control.add_ecc_errors(rig.sim, 0, uncorrected=1)
    rig.start()
    control.lose(rig.sim, 1)
    rig.until_faults({0: {"ecc"}, 1: {"gpu-lost"}})
    rig.stop()
    control.remove_processes(rig.sim, 0)
    control.set_persistence(rig.sim, False)
    with pytest.raises(TemporaryError, match="repair is still pending"):
        dra_gpu(rig, "confirm-reset", "gpu-0")
    with pytest.raises(TemporaryError, match="off the bus"):
        dra_gpu(rig, "confirm-reset", "gpu-1")


def test_the_doctor_applies_overrides_to_stored_faults_and_sees_a_cure(rig):
    store_xids(rig, 54, 13, 119, kinds={0: {"xid"}, 1: {"xid"}, 2: {"xid", "reset-required"}})
    control.set_fabric(rig.sim, "not-started", gpu=3)
    assert doctor(rig) == dict.fromkeys(range(4), "failed")

    control.reset(rig.sim, 2)
    (config := rig.sim.with_name("config.yaml")).write_text("version: v1\nhealth: {ignoredFaults: [fabric]}")
    assert doctor(rig, DP_DISABLE_HEALTHCHECKS="54", CONFIG_FILE=str(config)) == {1: "failed", 2: "warning"}


def test_inspect_applies_overrides(rig):
    control.xid(rig.sim, 0, 64)
    control.set_recovery_action(rig.sim, 0, 0)
    assert "gpu-0 " not in dra_gpu(rig, "inspect").stdout
    result = dra_gpu(rig, "inspect", DP_DISABLE_HEALTHCHECKS="64")
    assert ("gpu-0 " in result.stdout, result.stderr) == (True, "")


def test_inspect_reads_the_stored_xids_or_says_that_it_has_not(rig):
    assert "Earlier XIDs are unknown" in dra_gpu(rig, "inspect").stdout
    store_xids(rig, 54, kinds={0: {"xid"}})
    result = dra_gpu(rig, "inspect")
    assert ("gpu-0 " in result.stdout, "unknown" in result.stdout, "XID 54" in result.stderr) == (False, False, True)
    assert re.search(r"^gpu-0 .* xid\ngpu-1 .* -$", dra_gpu(rig, "inspect", "--kubernetes=1.36").stdout, re.M)
    assert "gpu-0 " in dra_gpu(rig, "inspect", DP_DISABLE_HEALTHCHECKS="54").stdout

    (rig.state_dir / "health.json").write_text("{")
    result = dra_gpu(rig, "inspect", "-o", "json")
    assert json.loads(result.stdout)["items"] and "earlier XIDs are unknown" in result.stderr


def test_inspect_shows_replicas_and_what_a_rule_or_a_label_may_change(tmp_path):
    rig = Rig(tmp_path).create("h100:2,l4:2")
    rig.state_dir = tmp_path / "gpu.nvidia.com"
    (folder := tmp_path / "configs").mkdir()
    (folder / "other").write_text("version: v1")
    (folder / "default").write_text("""
        gpus: [{select: "device.attributes['gpu.nvidia.com'].minor == 3", exclude: true}]
        sharing: {mps: {resources: [{name: nvidia.com/gpu, rename: nvidia.com/part, replicas: 8, devices: [0, 1]}]}}
    """)
    result = dra_gpu(rig, "inspect", CONFIG_FILE=str(folder))
    assert [line.split()[:-1] for line in result.stdout.split("\n\n")[1].splitlines()] == [
        ["RESOURCE", "ALLOCATABLE", "GPU", "PROFILE", "REPLICAS", "SHARING"],
        ["nvidia.com/gpu", "1", "gpu-2", "-", "1", "none"],
        ["nvidia.com/part", "16", "gpu-0", "-", "8", "mps"],
        ["gpu-1", "-", "8", "mps"],
    ]
    warnings = ["mixes GPU models", "excludes gpu-3", "nvidia.com/part will be offered only while MPS", "labels choose"]
    assert re.fullmatch("".join(f"warning: .*{each}.*\n" for each in warnings), result.stderr)
    listing = json.loads(dra_gpu(rig, "inspect", "-o", "json", CONFIG_FILE=str(folder)).stdout)
    assert [each["allocatable"] for each in listing["extendedResources"]] == [1, 16]
