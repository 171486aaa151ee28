"""mig-parted files, NVIDIA's generated names, and what a layout means for each GPU."""

import itertools
from dataclasses import replace

import pytest

from dra_gpu.core.errors import InputError
from dra_gpu.core.gpu.inventory import Placement
from dra_gpu.core.layouts.generated import generated_layouts
from dra_gpu.core.layouts.mig_parted import Entry, parse_layouts
from dra_gpu.core.layouts.placement import place
from dra_gpu.core.layouts.plan import LayoutOrder, plan_layout, steps_for
from dra_gpu.core.ledger.device_ref import Partition
from dra_gpu.core.view import GpuPolicy
from dra_gpu.sim import models, partitions
from dra_gpu.sim.state import GpuInstance
from tests.simulated_hardware import Rig
from tests.unit.gpus import MIG_MODELS, gpu, node, partitioned

LABEL = GpuPolicy(mig="label")
FILE = """\
version: v1
mig-configs:
  # The first GPU stays whole.
  inference:
    - devices: all
      mig-enabled: true
      mig-devices:
        "1g.10gb": 3
        4g.40gb: 1
        2g.20gb: 0
    - devices: [0]
      mig-enabled: false
  by-board:
    - device-filter: ["0x20B710DE", "0x233010DE:0x000110DE"]
      devices: all
      mig-enabled: true
      mig-devices: {1g.6gb+me: 1}
    - device-filter: 0x233010de:0x16C110DE
      devices: all
      mig-enabled: true
      mig-devices: {}
"""


def file_with(entry):
    return f"version: v1\nmig-configs:\n  mine:\n    - {{{entry}}}\n"


def planned(name, gpus="h100:2", text=None, **changes):
    view = node(gpus, LABEL, **changes)
    order = LayoutOrder(name, parse_layouts(text.encode(), "f") if text else {})
    return plan_layout(order, view.inventory.gpus, view.policies, view.numbers)


def test_the_last_entry_that_selects_a_gpu_counts():
    plan = planned("inference", text=FILE)
    assert plan.matching == ("GPU-0",)
    assert plan.changes == {"GPU-1": Entry(True, (("1g.10gb", 3), ("4g.40gb", 1)))}


def test_device_filters_pick_boards_and_the_rest_is_left_alone():
    plan = planned("by-board", "h100:1,a30:1,h200:1,l4:1", FILE)
    assert {uuid: entry.counts for uuid, entry in plan.changes.items()} == {"GPU-0": (), "GPU-1": (("1g.6gb+me", 1),)}
    assert plan.skipped == ("GPU-2",)


@pytest.mark.parametrize(
    "saved",
    [
        FILE.encode("utf-8-sig"),
        FILE.encode("utf-16"),
        FILE.replace("\n", " \r\n").encode(),
        FILE.replace(": ", ":\t").encode(),
        FILE.replace("  ", "\N{NO-BREAK SPACE} ").encode(),
        f"---\n{FILE}...\n".encode(),
    ],
    ids=range(6),
)
def test_a_file_reads_alike_however_it_was_saved(saved):
    assert parse_layouts(saved, "f") == parse_layouts(FILE.encode(), "f")


@pytest.mark.parametrize(
    ("text", "error"),
    [
        ("", "f:1: the file is empty"),
        ("apiVersion: v1\nkind: ConfigMap\n", "f:1: this is a Kubernetes manifest"),
        (FILE.replace("v1", "v2"), "f:1: version: expected v1, found 'v2'"),
        (FILE.replace("mig-configs", "migConfigs"), "f:2: unknown key 'migConfigs'. Did you mean mig-configs?"),
        ("version: v1\nmig-configs: {}", "f:2: mig-configs: there is no layout"),
        ("version: v1\nmig-configs:\n  mine:\n", "f:3: mig-configs.mine: the layout has no entry"),
        (FILE.replace("      mig-enabled: false", "       mig-enabled: false"), "f:12: not valid YAML"),
        (FILE.replace("by-board", "inference"), "f:13: 'inference' is already set on line 4"),
        (FILE.replace('"1g.10gb": 3', "1g.10: 3"), "f:8: mig-configs.inference[0].mig-devices.1g.10: this is no MIG"),
        (FILE.replace('10gb": 3', '10gb": -3'), "f:8: mig-configs.inference[0].mig-devices.1g.10gb: expected a whole"),
        (FILE.replace("[0]", "0-3"), "f:11: mig-configs.inference[1].devices: expected all, or a list"),
        (FILE.replace("0x20B710DE", "0x20B7"), "f:14: mig-configs.by-board[0].device-filter[0]: expected a PCI"),
        (file_with("mig-enabled: false"), "f:4: mig-configs.mine[0]: devices is missing"),
        (file_with("devices: all, mig-enabled: true"), "f:4: mig-configs.mine[0]: mig-devices is missing"),
        (file_with("devices: all, mig-enabled: true, mig-devices: "), "f:4: mig-configs.mine[0]: mig-devices is miss"),
        (file_with("devices: all, mig-enabled: false, mig-devices: {1g.10gb: 1}"), "but mig-enabled is false"),
        (file_with("devices: all, mig-enabled: true, mig-devices: {1g.10gb: 0}"), "every number is 0"),
        (file_with('devices: all, mig-enabled: true, mig-devices: {"\\e[2J": 1}'), "mig-devices.'\\x1b[2J': this is"),
    ],
    ids=range(18),
)
def test_a_bad_file_gets_its_line_and_the_cause(text, error):
    with pytest.raises(InputError) as raised:
        parse_layouts(text.encode(), "f")
    assert error in str(raised.value)


@pytest.mark.parametrize(
    ("model", "name", "counts"),
    [
        ("h100", "all-1g.10gb", {"1g.10gb": 7}),
        ("a100-40gb", "all-1g.10gb", {"1g.10gb": 4}),
        ("h100", "all-1g.10gb.me", {"1g.10gb+me": 1}),
        ("h100", "all-balanced", {"1g.10gb": 2, "2g.20gb": 1, "3g.40gb": 1}),
        ("a30", "all-balanced", {"1g.6gb": 2, "2g.12gb": 1}),
        ("rtxpro6000", "all-balanced", {"1g.24gb": 2, "2g.48gb": 1}),
        ("rtxpro6000", "all-1g.24gb-me", {"1g.24gb-me": 4}),
        ("rtxpro6000", "all-2g.48gb.me.all", {"2g.48gb+me.all": 1}),
        ("h200", "all-enabled", {}),
    ],
)
def test_generated_names(model, name, counts):
    assert planned(name, model).changes == {"GPU-0": Entry(True, tuple(counts.items()))}


@pytest.mark.parametrize("name", MIG_MODELS)
def test_exactly_what_the_simulated_board_takes_is_placed(name):
    model, profiles = models.MODELS[name], gpu(name).mig.profiles
    slots = [(profile, start) for profile in model.profiles for start in profile.starts]
    possible = set()

    def fill(instances, rest):
        possible.add(tuple(sorted(instance.profile_id for instance in instances)))
        for at, (profile, start) in enumerate(rest):
            if partitions.fits(model, instances, profile, start):
                fill((*instances, GpuInstance(0, 0, profile.id, start)), rest[at + 1 :])

    fill((), slots)
    for ids in {tuple(sorted((*ids, profile.id))) for ids in possible for profile in profiles}:
        counts = tuple((profile.name, ids.count(profile.id)) for profile in profiles if profile.id in ids)
        if ids in possible:
            placed = place(counts, profiles)
            assert tuple(sorted(each.profile_id for each in placed)) == ids
            assert not any(one.placement.overlaps(other.placement) for one, other in itertools.combinations(placed, 2))
        else:
            with pytest.raises(InputError, match="do not fit"):
                place(counts, profiles)
    assert all(planned(layout, name).error is None for layout in generated_layouts(profiles))


def test_a_generated_name_leaves_boards_without_that_profile_alone():
    plan = planned("all-1g.10gb", "h100:1,a30:1,l4:1")
    assert (list(plan.changes), plan.skipped, plan.error) == (["GPU-0"], ("GPU-1",), None)


def test_only_gpus_with_the_rule_follow_the_label():
    gpus = [gpu(number=0), gpu(number=1), gpu(number=2), gpu(number=3, vgpu_guest=True)]
    policies = {"GPU-0": GpuPolicy(), "GPU-1": LABEL, "GPU-2": replace(LABEL, exclude=True), "GPU-3": LABEL}
    assert list(planned("all-balanced", gpus, policies=policies).changes) == ["GPU-1"]
    assert planned("all-balanced", "l4:2") is None


@pytest.mark.parametrize(
    ("name", "entry", "error"),
    [
        ("all-1g.5gb", "devices: all", "all-7g.80gb, mine, all-1g.6gb,"),
        ("all-1g.5gb", "devices: [1]", "all-7g.80gb, all-1g.6gb,"),
        ("mine", "devices: [7]", "f:4: mig-configs.mine[0]: no entry selects a GPU"),
        ("mine", "devices: [0, 2]", "f:4: mig-configs.mine[0]: on gpu-2 (NVIDIA L4), there is no MIG"),
        ("mine", "devices: all", "on gpu-1 (NVIDIA A30), there is no profile 1g.10gb. The profiles are 1g.6gb, "),
    ],
)
def test_a_layout_that_one_gpu_cannot_have_changes_none(name, entry, error):
    plan = planned(name, "h100:1,a30:1,l4:1", file_with(f"{entry}, mig-enabled: true, mig-devices: {{1g.10gb: 1}}"))
    assert error in plan.error and not plan.changes


def test_a_gpu_matches_wherever_its_instances_are():
    text = file_with("devices: all, mig-enabled: true, mig-devices: {1g.10gb: 1, 1c.3g.40gb: 2}")
    layouts = [
        [("1g.10gb", 6), ("3g.40gb", 0, [1, 1])],
        [("1g.10gb", 0), ("3g.40gb", 4, [1, 1])],
        [("1g.10gb", 0), ("3g.40gb", 4, [1])],
        [("1g.10gb", 0), ("1g.10gb", 1, []), ("3g.40gb", 4, [1, 1])],
    ]
    gpus = [partitioned(gpu(number=number), *layout) for number, layout in enumerate(layouts)]
    assert planned("mine", gpus, text).matching == ("GPU-0", "GPU-1")


def test_a_pending_mode_is_no_match():
    board = gpu("a100-80gb")
    assert planned("all-disabled", [replace(board, mig=replace(board.mig, pending=True))]).changes


def test_instances_that_the_layout_has_too_stay():
    mig = partitioned(gpu(), ("3g.40gb", 0), ("1g.10gb", 6), ("1g.10gb", 5, [])).mig
    steps = steps_for(mig, Entry(True, (("3g.40gb", 1), ("1g.10gb", 1), ("2g.20gb", 1))))
    assert [each.placement for each in steps.destroy] == [Placement(5, 1)]
    assert (steps.mode, [each.placement for each in steps.create]) == (None, [Placement(4, 2)])


def test_after_a_reboot_a_held_partition_comes_back_in_its_place():
    entry, held = Entry(True, (("3g.40gb", 1), ("1g.10gb", 1))), Partition(19, Placement(2, 1))
    assert held not in [each.partition for each in steps_for(gpu().mig, entry).create]
    assert held in [each.partition for each in steps_for(gpu().mig, entry, [held]).create]


def test_a_gpu_that_lists_no_profiles_outside_mig_mode():
    silent = replace(gpu(), mig=replace(gpu().mig, profiles=()))
    assert planned("all-3g.40gb", [silent]).changes == {"GPU-0": Entry(True)}
    assert "no layout 'typo'" in planned("typo", [silent]).error
    sibling = partitioned(gpu(number=1))
    assert planned("all-3g.40gb", [silent, sibling]).changes["GPU-0"].counts == (("3g.40gb", 2),)
    assert "no layout" in planned("all-3g.20gb", [silent, sibling]).error


def test_smaller_compute_instances_are_made(tmp_path):
    rig = Rig(tmp_path).create("h100:1")
    hardware, uuid = rig.start(), rig.uuids[0]
    try:
        mig = hardware.set_mig_mode(uuid, True).mig
        counts = (("1c.3g.40gb", 3), ("1c.4g.40gb", 1), ("2c.4g.40gb", 1))
        for instance in place(counts, mig.profiles) * 2:
            board = hardware.create_partition(uuid, instance.partition, instance.computes)
    finally:
        rig.stop()
    assert [sorted(c.compute_slices for c in i.compute_instances) for i in board.mig.instances] == [[1, 2], [1, 1, 1]]
    assert (board.pci_id, board.pci_subsystem_id) == (0x233010DE, 0x16C110DE)
    with pytest.raises(InputError, match="no compute instance of 3 slices"):
        place((("3c.4g.40gb", 1),), mig.profiles)
