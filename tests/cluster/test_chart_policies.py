"""The chart's RBAC and admission policies, against the real API server. dra-gpu does not run."""

import contextlib
import copy
import json
from functools import partial

import pytest

from dra_gpu.core.kube.conditions import REASONS, REBOOT
from dra_gpu.sim.cluster.api import ApiError
from dra_gpu.sim.cluster.driver import in_served_version
from tests.cluster import manifests
from tests.cluster.chart import CHART, NAMESPACE, RELEASE, token_for
from tests.cluster.node import Node
from tests.waiting import wait_for

OTHER = "other-node"
OPTIONS = {"retryPods": True, "evictFromFailedGpus": True}


@pytest.fixture
def install(cluster, namespace):
    """Install the chart with no node to run on. Return a client with a token such as kubelet gives its pods."""
    api = cluster.api
    helm = ("helm", f"--namespace={NAMESPACE}")

    def install(values=None):
        values = json.dumps({"nodeSelector": {"no": "node"}} | (values or {}))
        cluster.run(*helm, "install", RELEASE, CHART, "--create-namespace", "--values=-", stdin=values)
        api.create({"apiVersion": "v1", "kind": "Node", "metadata": {"name": OTHER}})
        holder = api.create(manifests.pod("holder", nodeName=cluster.node_name, serviceAccountName=RELEASE), NAMESPACE)
        driver = api.with_token(token_for(api, holder))
        wait_until_enforced(cluster, driver)
        return driver

    yield install
    cluster.run(*helm, "uninstall", RELEASE, "--ignore-not-found")
    api.delete("pods", None, NAMESPACE)
    for pod in namespace.items("pods", fieldSelector=f"spec.nodeName={OTHER}"):
        namespace.delete(pod, force=True)
    wait_for(lambda: not api.items("pods", NAMESPACE), "the token's pod to go")


def wait_until_enforced(cluster, driver):
    """Policies take effect a moment after they are stored."""
    foreign = resource_slice(cluster.api, OTHER)
    wait_for(lambda: "only the slices" in refusal(driver.create, foreign, dryRun="All"), "the policies", every=0.2)
    wrong = in_served_version(cluster.api, configured({"kind": "Other"}))
    wait_for(lambda: refusal(cluster.api.create, wrong, dryRun="All"), "the policies", every=0.2)


def refusal(call, *arguments, **options):
    try:
        call(*arguments, **options)
    except ApiError as error:
        return str(error)
    return ""


def resource_slice(api, node, name="slice", **spec):
    pool = {"name": node, "generation": 1, "resourceSliceCount": 1}
    return {
        "apiVersion": api.resource("ResourceSlice").api_version,
        "kind": "ResourceSlice",
        "metadata": {"name": name},
        "spec": {"driver": manifests.GPU, "nodeName": node, "pool": pool} | spec,
    }


def event(about, host, instance=None):
    return {
        "apiVersion": "v1",
        "kind": "Event",
        "metadata": {"generateName": "test-"},
        "involvedObject": about,
        "source": {"host": host},
        "reportingInstance": instance or host,
    }


def evict(api, namespace, name, query=""):
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
    api.request("POST", f"/api/v1/namespaces/{namespace.name}/pods/{name}/eviction{query}", eviction)


def configured(fields, make=manifests.template):
    parameters = {"apiVersion": "resource.nvidia.com/v1beta1", "kind": "GpuConfig"} | fields
    return make("configured", config=[manifests.opaque(parameters)])


def mps(**fields):
    return {"sharing": {"strategy": "MPS", "mpsConfig": fields}}


def check_slices(cluster, driver):
    api, node = cluster.api, cluster.node_name
    own = driver.create(resource_slice(api, node))
    own["spec"]["pool"]["generation"] = 2
    driver.replace(own)
    driver.delete("resourceslices", "slice")

    foreign = api.create(resource_slice(api, OTHER, "foreign"))
    changed = copy.deepcopy(foreign)
    changed["spec"]["pool"]["generation"] = 2
    only_own = f"only the slices of node {node}"
    assert only_own in refusal(driver.create, resource_slice(api, OTHER))
    assert only_own in refusal(driver.replace, changed)
    assert only_own in refusal(driver.delete, "resourceslices", "foreign")
    assert only_own in refusal(driver.create, resource_slice(api, node, nodeName=None, allNodes=True))
    assert "slices of gpu.nvidia.com" in refusal(driver.create, resource_slice(api, node, driver="nic.example.com"))
    assert "only to the pool" in refusal(driver.create, resource_slice(api, OTHER, nodeName=node))
    assert "take the name" in refusal(driver.create, resource_slice(api, node, f"00000-gpu.nvidia.com-{OTHER}"))
    assert "node (none)" in refusal(api.with_token(token_for(api)).create, resource_slice(api, node))
    assert api.get("resourceslices", "foreign") == foreign


def check_node(cluster, driver):
    node = cluster.node_name
    for value in "1", "2", None:
        metadata = {"labels": {"nvidia.com/gpu.count": value}, "annotations": {"gpu.nvidia.com/status": value}}
        driver.patch("nodes", node, {"metadata": metadata})
        counts = {"nvidia.com/gpu": value}
        driver.patch("nodes/status", node, {"status": {"allocatable": counts, "capacity": counts}})

    owner = {"apiVersion": "v1", "kind": "Pod", "name": "gone", "uid": "1"}
    for resource, name, change, why in [
        ("nodes", OTHER, {"metadata": {"labels": {"nvidia.com/gpu.count": "1"}}}, "only node"),
        ("nodes/status", OTHER, {"status": {"allocatable": {"nvidia.com/gpu": "1"}}}, "only node"),
        ("nodes", node, {"metadata": {"labels": {"tier": "trusted"}}}, "only the labels"),
        ("nodes", node, {"metadata": {"labels": {"kubernetes.io/os": None}}}, "only the labels"),
        ("nodes", node, {"metadata": {"labels": {"nvidia.com/device-plugin.config": "a"}}}, "only the labels"),
        ("nodes", node, {"metadata": {"labels": {"nvidia.com/gpu.deploy.driver": "false"}}}, "only the labels"),
        ("nodes/status", node, {"metadata": {"labels": {"tier": "trusted"}}}, "only the labels"),
        ("nodes", node, {"metadata": {"annotations": {"note": "a"}}}, "only annotations"),
        ("nodes", node, {"metadata": {"annotations": {"cordon.gpu.nvidia.com/gpu-0": ""}}}, "only annotations"),
        ("nodes", node, {"metadata": {"finalizers": ["example.com/stay"]}}, "finalizers"),
        ("nodes", node, {"metadata": {"ownerReferences": [owner]}}, "owners"),
        ("nodes", node, {"spec": {"unschedulable": True}}, "spec"),
        ("nodes/status", node, {"status": {"allocatable": {"cpu": "999"}}}, "only capacity and allocatable"),
        ("nodes/status", node, {"status": {"conditions": None}}, "only capacity and allocatable"),
    ]:
        assert why in refusal(driver.patch, resource, name, change), change
    assert "only annotations" in refusal(
        driver.patch, "nodes", node, {"metadata": {"annotations": {"reset.gpu.nvidia.com/gpu-0": "{}"}}}
    )

    patch = partial(Node(cluster).patch_conditions, driver)
    for status in "True", "False":
        patch([{"type": kind, "status": status} for kind in REASONS])
    for other in {"type": "Ready", "status": "False"}, {"type": "GPUOther"}, {"type": "Ready", "$patch": "delete"}:
        assert "own conditions" in refusal(patch, [{"type": REBOOT, "status": "True"}, other]), other
    patch([{"type": kind, "$patch": "delete"} for kind in REASONS])


def check_events(cluster, driver):
    node = cluster.node_name
    pod = {"kind": "Pod", "name": "any", "namespace": "default"}
    driver.create(event({"kind": "Node", "name": node}, node))
    driver.create(event(pod, node))
    assert "only as node" in refusal(driver.create, event(pod, OTHER, node))
    assert "only as node" in refusal(driver.create, event(pod, node, OTHER))
    assert "only about" in refusal(driver.create, event({"kind": "Node", "name": OTHER}, node))
    assert "only about" in refusal(driver.create, event(pod | {"kind": "Secret"}, node))


def check_pods(cluster, driver, namespace):
    namespace.create(manifests.pod("foreign", nodeName=OTHER), manifests.pod("own", nodeName=cluster.node_name))
    retry = {"metadata": {"annotations": {"gpu.nvidia.com/retry": "1"}}}
    driver.patch("pods", "own", retry, namespace.name)
    assert "only the pods of node" in refusal(driver.patch, "pods", "foreign", retry, namespace.name)
    for change in [
        {"metadata": {"annotations": {"note": "a"}}},
        {"metadata": {"labels": {"app": "a"}}},
        {"metadata": {"finalizers": ["example.com/stay"]}},
        {"spec": {"activeDeadlineSeconds": 1}},
    ]:
        assert "only the annotation" in refusal(driver.patch, "pods", "own", change, namespace.name), change

    # The policy finds the pod in a cache, which follows a moment behind.
    wait_for(lambda: refusal(evict, driver, namespace, "foreign", "?dryRun=All"), "the policy to see the pod")
    assert "evict only the pods of node" in refusal(evict, driver, namespace, "foreign")
    evict(driver, namespace, "own")
    namespace.wait_gone("own")
    evict(cluster.api, namespace, "foreign")


def check_deletions(cluster, driver, namespace):
    # The owner must exist, for the garbage collector, and have a controller that leaves these pods alone.
    parent = namespace.create(manifests.job(manifests.pod("parent"), managedBy="example.com/nobody"))["metadata"]
    job = {"apiVersion": "batch/v1", "kind": "Job", "name": "parent", "uid": parent["uid"], "controller": True}
    absent = {"name": "absent", "secret": {"secretName": "absent"}}

    def deleting(name, owner=job, node=cluster.node_name, gpu=True, waits=True, **spec):
        made = manifests.pod(name, nodeName=node, limits={"nvidia.com/unserved": 0} if gpu else {}, **spec)
        if waits:
            made["spec"]["volumes"] = [absent]
            made["spec"]["containers"][0]["volumeMounts"] = [{"name": "absent", "mountPath": "/absent"}]
        namespace.create(made)
        if not waits:
            key = "initContainerStatuses" if "initContainers" in spec else "containerStatuses"
            wait_for(lambda: any("containerID" in each for each in namespace.pod(name)["status"].get(key, ())), name)
        if owner:
            cluster.api.patch("pods", name, {"metadata": {"ownerReferences": [owner]}}, namespace.name)
        return refusal(driver.delete, "pods", name, namespace.name, dryRun="All")

    assert deleting("waiting") == ""
    assert "only the pods of node" in deleting("elsewhere", node=OTHER)
    assert "no container has started" in deleting("running", waits=False)
    assert "no container has started" in deleting("init", waits=False, initContainers=[manifests.container("init")])
    assert "that a controller replaces" in deleting("bare", owner=None)
    assert "that a controller replaces" in deleting("dependent", owner=job | {"controller": False})
    assert "have a claim or ask for" in deleting("cpu", gpu=False)


def check_claim_configs(cluster):
    def refusal_of(manifest):
        return refusal(cluster.api.create, in_served_version(cluster.api, manifest), dryRun="All")

    slicing = {"strategy": "TimeSlicing"}
    for fields in [
        {},
        {"sharing": None},
        {"sharing": slicing},
        {"sharing": slicing | {"timeSlicingConfig": {"interval": "Long"}}},
        {"kind": "MigDeviceConfig", **mps()},
        {"kind": "VfioDeviceConfig", "iommu": {"backendPolicy": "PreferIommuFD", "enableAPIDevice": True}},
        mps(defaultActiveThreadPercentage=100, defaultPinnedDeviceMemoryLimit="10Gi", multiUser=True),
        mps(defaultPinnedDeviceMemoryLimit=2**30, defaultPerDevicePinnedMemoryLimit={"0": "1Gi"}),
    ]:
        assert refusal_of(configured(fields)) == ""
    others = {"opaque": {"driver": "nic.example.com", "parameters": {"kind": "NicConfig"}}}
    assert refusal_of(manifests.claim("other-driver", config=[others])) == ""

    for fields, why in [
        ({"apiVersion": "gpu.resource.nvidia.com/v1alpha1"}, "apiVersion must be resource.nvidia.com/v1beta1"),
        ({"kind": "GPUConfig"}, "kind must be GpuConfig or MigDeviceConfig"),
        ({"strategy": "MPS"}, "parameters has an unknown field"),
        ({"iommu": {}}, "parameters has an unknown field"),
        ({"kind": "VfioDeviceConfig", "iommu": {"backendPolicy": "Legacy"}}, "LegacyOnly or PreferIommuFD"),
        ({"kind": "VfioDeviceConfig", "iommu": {"enableAPIDevice": "true"}}, "true or false"),
        ({"sharing": "MPS"}, "sharing must be an object"),
        ({"sharing": {}}, "strategy must be TimeSlicing or MPS"),
        ({"sharing": {"strategy": "mps"}}, "strategy must be TimeSlicing or MPS"),
        ({"sharing": slicing | {"replicas": 4}}, "sharing has an unknown field"),
        ({"sharing": slicing | {"mpsConfig": {}}}, "mpsConfig with MPS"),
        ({"sharing": slicing | {"timeSlicingConfig": {"interval": "long"}}}, "Default, Short, Medium or Long"),
        (mps(memoryLimit="1Gi"), "mpsConfig has an unknown field"),
        (mps(defaultActiveThreadPercentage=101), "from 0 to 100"),
        (mps(defaultActiveThreadPercentage="50"), "from 0 to 100"),
        (mps(defaultPinnedDeviceMemoryLimit="10GB"), "at least 1Mi"),
        (mps(defaultPinnedDeviceMemoryLimit=10), "at least 1Mi"),
    ]:
        for make in manifests.template, manifests.claim:
            assert why in refusal_of(configured(fields, make)), fields
    config = [{"opaque": {"driver": manifests.GPU, "parameters": {"kind": "GpuConfig"}}}]
    wrong_class = manifests.claim("wrong") | {"kind": "DeviceClass", "spec": {"config": config}}
    assert "apiVersion must be" in refusal_of(wrong_class)


@pytest.mark.parametrize(
    "version",
    [
        "default",
        pytest.param("1.33", marks=[pytest.mark.cluster(version="1.33"), pytest.mark.long]),
        pytest.param("1.32", marks=[pytest.mark.cluster(version="1.32"), pytest.mark.long]),
    ],
)
def test_the_policies_pass_what_is_right_and_name_what_is_wrong(version, cluster, namespace, install):
    driver = install(OPTIONS)
    check_slices(cluster, driver)
    check_node(cluster, driver)
    check_events(cluster, driver)
    check_pods(cluster, driver, namespace)
    check_claim_configs(cluster)


def test_by_default_the_token_has_only_the_documented_rights(cluster, namespace, install):
    driver = install()
    check_deletions(cluster, driver, namespace)

    def rights(api):
        review = {"apiVersion": "authorization.k8s.io/v1", "kind": "SelfSubjectRulesReview", "metadata": {}}
        rules = api.create(review | {"spec": {"namespace": NAMESPACE}})["status"]["resourceRules"]
        found = {name: sorted(rule["verbs"]) for rule in rules for name in rule["resources"]}
        return {name: verbs for name, verbs in found.items() if not name.startswith("selfsubject")}

    assert rights(driver) == {
        "deviceclasses": ["get"],
        "devicetaintrules": ["list", "watch"],
        "events": ["create"],
        "jobs": ["get"],
        "nodes": ["get", "list", "patch", "watch"],
        "nodes/status": ["patch"],
        "pods": ["delete", "list", "patch", "watch"],
        "resourceclaims": ["get"],
        "resourceslices": ["create", "delete", "list", "update", "watch"],
    }


def test_make_rooms_token_may_write_only_what_a_run_needs(cluster, namespace, install):
    install({"makeRoom": {"enabled": True, "schedule": "0 0 31 2 *"}})
    api, node, space = cluster.api, cluster.node_name, namespace.name
    room = api.with_token(token_for(api, account=f"{RELEASE}-make-room"))
    namespace.create(manifests.claim("free"), manifests.claim("used"), manifests.pod("plain", nodeName=OTHER))
    namespace.create(manifests.legacy_pod("gpu", nodeName=OTHER), manifests.pod("pending", nodeSelector={"no": "node"}))

    def allocated(**fields):
        result = {"request": "gpu", "driver": manifests.GPU, "pool": node, "device": "gpu-0"} | fields
        return {"allocation": {"devices": {"results": [result]}}}

    user = {"resource": "pods", "name": "gpu", "uid": namespace.pod("gpu")["metadata"]["uid"]}
    api.patch("resourceclaims/status", "used", {"status": allocated() | {"reservedFor": [user]}}, space)
    cases = [
        ("nodes", node, {"metadata": {"annotations": {"keep.gpu.nvidia.com/GPU-0": "{}"}}}, ""),
        ("nodes", node, {"metadata": {"annotations": {"keep-for-legacy.gpu.nvidia.com/GPU-0": "{}"}}}, ""),
        ("nodes", node, {"metadata": {"annotations": {"cordon.gpu.nvidia.com/GPU-0": ""}}}, "only the orders"),
        ("nodes", node, {"metadata": {"annotations": {"reset.gpu.nvidia.com/GPU-0": ""}}}, "only the orders"),
        ("nodes", node, {"metadata": {"labels": {"tier": "trusted"}}}, "only the orders"),
        ("nodes", node, {"spec": {"unschedulable": True}}, "only the orders"),
        ("pods/status", "pending", {"status": {"nominatedNodeName": node}}, ""),
        ("pods/status", "pending", {"status": {"phase": "Failed"}}, "only the nominated node"),
        ("pods/status", "pending", {"metadata": {"labels": {"app": "web"}}}, "only the nominated node"),
        ("pods", "pending", {"metadata": {"labels": {"app": "web"}}}, "cannot patch"),
        ("resourceclaims", "free", {"metadata": {"finalizers": ["resource.kubernetes.io/delete-protection"]}}, ""),
        ("resourceclaims", "free", {"metadata": {"finalizers": ["example.com/stay"]}}, "Kubernetes' finalizer"),
        ("resourceclaims/status", "free", {"status": allocated()}, ""),
        ("resourceclaims/status", "free", {"status": allocated() | {"reservedFor": [user]}}, "only change the alloc"),
        ("resourceclaims/status", "free", {"status": allocated(driver="nic.example.com")}, "only devices of"),
        ("resourceclaims/status", "used", {"status": {"allocation": None, "reservedFor": None}}, "that a pod uses"),
    ]

    def wrong():
        answers = (
            (refusal(room.patch, kind, name, change, space, dryRun="All"), why) for kind, name, change, why in cases
        )
        evictions = {"gpu": "", "plain": "only pods that have a claim"}
        answers = [
            *answers,
            *((refusal(evict, room, namespace, n, "?dryRun=All"), why) for n, why in evictions.items()),
        ]
        return [(answer, why) for answer, why in answers if why not in answer or (answer and not why)]

    with contextlib.suppress(AssertionError):
        wait_for(lambda: not wrong(), "the policies", seconds=20, every=0.3)
    assert wrong() == []
    assert "cannot list" in refusal(room.items, "secrets", space)


def test_another_charts_device_classes_are_left_alone_or_adopted(cluster, install):
    api = cluster.api
    owner = {"meta.helm.sh/release-name": "nvidia-dra-driver-gpu", "meta.helm.sh/release-namespace": "nvidia"}
    metadata = {"name": manifests.GPU, "annotations": owner, "labels": {"app.kubernetes.io/managed-by": "Helm"}}
    theirs = api.create({"apiVersion": "resource.k8s.io/v1", "kind": "DeviceClass", "metadata": metadata, "spec": {}})

    def owners():
        classes = [item["metadata"] for item in api.items("deviceclasses")]
        return {each["name"]: each["annotations"]["meta.helm.sh/release-name"] for each in classes}

    def upgrade(*flags):
        return cluster.run("helm", "upgrade", RELEASE, CHART, f"--namespace={NAMESPACE}", "--reuse-values", *flags)

    install()
    assert "DeviceClass gpu.nvidia.com is left to its owner" in upgrade().stdout
    assert api.get("deviceclasses", manifests.GPU) == theirs
    assert owners()[manifests.MIG] == owners()[manifests.SHARE] == RELEASE

    upgrade("--set=nvidiaDeviceClasses=adopt", "--take-ownership", "--force-conflicts")
    upgrade("--set=nvidiaDeviceClasses=auto")
    assert owners() == dict.fromkeys([manifests.GPU, manifests.MIG, manifests.SHARE, manifests.VFIO], RELEASE)
    assert api.get("deviceclasses", manifests.GPU)["metadata"]["uid"] == theirs["metadata"]["uid"]
