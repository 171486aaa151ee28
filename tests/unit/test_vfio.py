"""The VFIO device in the slices, its config and metadata, and what sysfs says of it."""

import json
from dataclasses import replace

import pytest

from dra_gpu.core.cdi.metadata import BASE, POD_CLAIM_ANNOTATION, metadata_files
from dra_gpu.core.claims.allocation import allocation_of, entry_for
from dra_gpu.core.errors import DeviceUnavailable, InputError, TemporaryError
from dra_gpu.core.gpu.inventory import PciDevice
from dra_gpu.core.gpu.sharing import Iommu
from dra_gpu.core.kube.objects import Pod
from dra_gpu.core.ledger.device_ref import DeviceRef, Share
from dra_gpu.core.ledger.entries import GrantedDevice, LedgerEntry, conflicts
from dra_gpu.core.resourceslice.desired_slices import desired_slices
from dra_gpu.core.resourceslice.devices import catalog
from dra_gpu.core.view import Features, GpuPolicy, NodeView
from dra_gpu.node.gpu.hardware import discover
from dra_gpu.node.vfio.sysfs import Sysfs
from dra_gpu.sim import control
from dra_gpu.sim.pci import Kernel
from dra_gpu.sim.store import Store
from tests import vfio_trials
from tests.simulated_hardware import Rig
from tests.small_nodes import config

ADDRESS = "0000:1a:00.0"
POOL, SLICE, NONE = (Features(taints=True, counters=counters) for counters in ("pool", "slice", "none"))


@pytest.fixture(scope="module")
def inventory(tmp_path_factory):
    found = discover(Rig(tmp_path_factory.mktemp("vfio")).create("h100:1").machine).inventory
    pci = PciDevice(ADDRESS, 0x10DE, 0x2330, "GH100 [H100 SXM5 80GB]", 2**37)
    return replace(found, gpus=(replace(found.gpus[0], pci=pci),))


def view_of(inventory, *entries, **policy):
    uuid = inventory.gpus[0].uuid
    return NodeView(inventory, {uuid: 0}, {uuid: GpuPolicy(vfio=True, **policy)}, entries)


def published(view, features):
    return {each["name"]: each for spec in desired_slices(view, features, "node") for each in spec.get("devices", ())}


def entry(view, features, *devices, uid="uid", iommu=None, annotations=None, request="gpu", **result):
    parameters = {"apiVersion": "resource.nvidia.com/v1beta1", "kind": "VfioDeviceConfig", "iommu": iommu}
    results = [{"driver": "gpu.nvidia.com", "pool": "node", "request": request, "device": d} | result for d in devices]
    allocated = {"results": results, "config": [{"opaque": {"driver": "gpu.nvidia.com", "parameters": parameters}}]}
    metadata = {"namespace": "team", "name": "claim", "uid": uid, "annotations": annotations}
    claim = {"metadata": metadata, "status": {"allocation": {"devices": allocated}}}
    return entry_for(allocation_of(claim, "node"), view, catalog(view, features), 0)


def test_the_device_has_nvidias_name_and_attributes(inventory):
    device = published(view_of(inventory), POOL)["gpu-vfio-0"]
    values = {name: next(iter(value.values())) for name, value in device["attributes"].items()}
    expected = {
        "type": "vfio",
        "vendorID": "0x10de",
        "deviceID": "0x2330",
        "productName": "GH100 [H100 SXM5 80GB]",
        "iommuFDEnabled": False,
        "resource.kubernetes.io/pciBusID": ADDRESS,
        "parentUUID": inventory.gpus[0].uuid,
    }
    assert expected.items() <= values.items()
    assert (len(values["uuid"]), values["uuid"][14]) == (36, "5")
    assert device["capacity"] == {"addressableMemory": {"value": "128Gi"}}


@pytest.mark.parametrize("features", [POOL, SLICE, NONE], ids=lambda features: features.counters)
@pytest.mark.parametrize("policy", [{}, {"shares": 4}, {"mig": "dynamic"}, {"consumable": 4}], ids=str)
def test_the_vfio_device_and_each_other_form_of_its_gpu_exclude_each_other(inventory, features, policy):
    idle = view_of(inventory, **policy)

    def can_follow(first, second):
        held = entry(idle, features, first)
        assert conflicts(entry(idle, features, second, uid="other"), [held]) == (held,)
        view = view_of(inventory, held, **policy)
        devices, specs = published(view, features), desired_slices(view, features, "node")
        sets = [each["counters"] for spec in specs for each in spec.get("sharedCounters", ())]
        used = [each["counters"] for name in (first, second) for each in devices[name].get("consumesCounters", ())]
        fits = all(
            sum(int(each.get(name, {}).get("value", 0)) for each in used) <= int(total["value"])
            for counters in sets
            for name, total in counters.items()
        )
        return fits and not devices[second].get("taints")

    others = catalog(idle, features).keys() - {"gpu-vfio-0"}
    assert others
    assert not any(device.get("taints") for device in published(idle, features).values())
    for other in others:
        assert not can_follow(other, "gpu-vfio-0"), other
        assert not can_follow("gpu-vfio-0", other), other
        with pytest.raises(DeviceUnavailable, match="exclude each other"):
            entry(idle, features, other, "gpu-vfio-0")


@pytest.mark.parametrize("share", [None, Share("replicas", 4, 1)])
def test_a_legacy_pod_withdraws_the_vfio_device(inventory, share):
    ref = DeviceRef(inventory.gpus[0].uuid, share=share)
    legacy = LedgerEntry("grant", "legacy", "active", (GrantedDevice("id", ref),))
    assert published(view_of(inventory, legacy), POOL)["gpu-vfio-0"]["taints"]
    assert "gpu-vfio-0" not in published(view_of(inventory, legacy), Features())
    assert conflicts(entry(view_of(inventory), POOL, "gpu-vfio-0"), [legacy]) == (legacy,)


@pytest.mark.parametrize(
    ("text", "variables", "offered"),
    [
        ("", {}, False),
        ("gpus: [{vfio: true}]", {}, True),
        ("", {"VFIO_DEFAULT": "true"}, True),
        ("", {"FEATURE_GATES": "PassthroughSupport=true,DeviceMetadata=true"}, True),
    ],
)
def test_passthrough_is_off_unless_asked_for(text, variables, offered):
    parsed = config(text, **variables)
    assert (parsed.offers_vfio, parsed.warnings) == (offered, ())


def test_the_config_chooses_the_device_nodes(inventory):
    def read(iommu=None, **result):
        return entry(view_of(inventory), POOL, "gpu-vfio-0", iommu=iommu, **result).grants[0].sharing.iommu

    assert read() == read({"backendPolicy": "LegacyOnly"}) == Iommu(prefer_iommufd=False, api_device=False)
    assert read({"backendPolicy": "PreferIommuFD", "enableAPIDevice": True}) == Iommu(True, True)
    with pytest.raises(InputError, match=r"iommu\.backendPolicy: expected LegacyOnly or PreferIommuFD"):
        read({"backendPolicy": "legacy"})
    with pytest.raises(InputError, match=r"iommu\.enableAPIDevice: expected true or false"):
        read({"enableAPIDevice": "true"})
    with pytest.raises(InputError, match="Remove adminAccess"):
        read(adminAccess=True)


def test_a_metadata_file_has_the_layout_that_kubevirt_reads(inventory):
    def files(device, *pods, **fields):
        found = entry(view_of(inventory), POOL, device, **fields)
        return metadata_files(found, pods, "node", lambda grant: {"type": {"string": grant.ref.type}})

    (file,) = files("gpu-vfio-0", request="gpu/big", annotations={POD_CLAIM_ANNOTATION: "mine"})
    assert file.container_path == f"{BASE}/resourceclaimtemplates/mine/gpu/gpu.nvidia.com-metadata.json"
    device = {"driver": "gpu.nvidia.com", "pool": "node", "name": "gpu-vfio-0"}
    assert json.loads(file.content) == {
        "apiVersion": "metadata.resource.k8s.io/v1alpha1",
        "kind": "DeviceMetadata",
        "metadata": {"name": "claim", "namespace": "team", "uid": "uid", "generation": 1},
        "podClaimName": "mine",
        "requests": [{"name": "gpu/big", "devices": [device | {"attributes": {"type": {"string": "vfio"}}}]}],
    }
    (file,) = files("gpu-0", annotations={POD_CLAIM_ANNOTATION: "../../etc"})
    assert file.container_path == f"{BASE}/resourceclaims/claim/gpu/gpu.nvidia.com-metadata.json"
    for path, count in ("/var/run", 0), ("/run", 0), ("/var/run/secrets", 1):
        assert len(files("gpu-0", Pod("pod", "team", "pod", mount_paths=frozenset([path])))) == count


@pytest.fixture
def rig(tmp_path):
    rig = Rig(tmp_path).create("h100:1")
    control.add_iommu(rig.sim)
    rig.machine = replace(rig.machine, host_root=tmp_path / "host")
    return rig


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def test_the_simulator_answers_as_a_real_kernel_does(rig, tmp_path):
    control.add_pci_function(rig.sim, 0, "snd_hda_intel")
    kernel = Kernel(Store(rig.sim))
    kernel.hold = lambda group, address, node: kernel.open_group(group)
    assert vfio_trials.run(rig.machine, kernel, ADDRESS, tmp_path / "locks") == vfio_trials.ANSWERS


def test_the_closest_alias_names_the_module_and_the_nodes_database_the_product(rig):
    sysfs, host = Sysfs(rig.machine), rig.machine.host_root
    assert (sysfs.module_for(ADDRESS), sysfs.product_name(0x10DE, 0x2330)) == ("vfio_pci", None)
    write(rig.machine.proc / "sys/kernel/osrelease", "6.8.0\n")
    write(sysfs.devices / ADDRESS / "modalias", "pci:v000010DEd00002330sv000010DEsd000016C1bc03sc02i00\n")
    aliases = [
        "vfio_pci:v*d*sv*sd*bc*sc*i* vfio_pci",
        "vfio_pci:v000010DEd00002330sv*sd*bc*sc*i* nvgrace_gpu_vfio_pci",
        "vfio_pci:v000015B3d0000101Esv*sd*bc*sc*i* mlx5_vfio_pci",
        "pci:v000010DEd00002330sv000010DEsd*bc*sc*i* nouveau",
    ]
    write(host / "lib/modules/6.8.0/modules.alias", "".join(f"alias {line}\n" for line in aliases))
    write(host / "usr/share/misc/pci.ids", "10de  NVIDIA\n\t2321  Other\n\t\t10de 2330  Sub\n# Note\n\t2330  GH100\n")
    assert (sysfs.module_for(ADDRESS), sysfs.product_name(0x10DE, 0x2330)) == ("nvgrace_gpu_vfio_pci", "GH100")


def test_iommufd_is_used_only_where_it_is_preferred_and_present(rig):
    sysfs, classes = Sysfs(rig.machine), rig.machine.sys / "class"
    for name in "vfio/20", "misc/vfio":
        write(classes / name / "dev", "243:0\n")

    def paths(prefer):
        return [node.path for node in sysfs.device_nodes(ADDRESS, Iommu(prefer, api_device=True))]

    assert paths(True) == ["/dev/vfio/20", "/dev/vfio/vfio"]
    write(classes / "misc/iommu/dev", "10:122\n")
    with pytest.raises(TemporaryError, match="Use the other backendPolicy"):
        paths(True)
    write(sysfs.devices / ADDRESS / "vfio-dev/vfio3/dev", "242:3\n")
    assert paths(True) == ["/dev/vfio/devices/vfio3", "/dev/iommu"]
    assert paths(False) == ["/dev/vfio/20", "/dev/vfio/vfio"]
