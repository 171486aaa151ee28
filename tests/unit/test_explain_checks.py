"""`explain` says only what it has checked: cases that the cluster tests cannot set up, or only slowly."""

import json
from dataclasses import replace
from datetime import UTC, datetime
from types import SimpleNamespace

import pytest

from dra_gpu.core.config.model import Config, Replication
from dra_gpu.core.gpu.inventory import Fault
from dra_gpu.core.kube.node_status import ANNOTATION, status_annotation
from dra_gpu.core.kube.unpublished import unpublished_devices
from dra_gpu.core.ledger.queue import Queue
from dra_gpu.core.obstacles import obstacle_reports
from dra_gpu.core.resourceslice.devices import catalog
from dra_gpu.core.view import Features, GpuPolicy, Obstacle
from dra_gpu.explain.admission import refused, unknown_runtime
from dra_gpu.explain.controllers import Family, explain_family
from dra_gpu.explain.diagnose import explain
from dra_gpu.explain.snapshot import Snapshot
from tests.cluster.breakages import DEVICES, HOSTNAME, REQUIRED, core, sharing
from tests.cluster.manifests import (
    MIG,
    SHARE,
    alternative,
    claim,
    claim_pod,
    container,
    deployment,
    first_available,
    job,
    legacy_pod,
    pod,
    request,
    template,
)
from tests.selector_cases import expand
from tests.unit import gpus
from tests.unit.snapshots import COUNTERS, NEWEST, bound, driver_pod, explained, gpu_node, held, says

NOW = datetime(2026, 1, 1, 12, tzinfo=UTC)
EVERY_CLUSTER = pytest.mark.parametrize("features", [Features(), COUNTERS, NEWEST], ids=["plain", "counters", "taints"])


def reported(view, features=COUNTERS, config=None, name="a", **resources):
    """A Node and its slices, with the report that the daemon itself would write."""
    node, *slices = gpu_node(view, features, name, **resources)
    config = config or Config()
    obstacles = obstacle_reports(view, config, features)
    report = status_annotation(view, config, None, (), Queue(), in_pod=True, features=features, obstacles=obstacles)
    node["metadata"]["annotations"] = {ANNOTATION: report}
    return [node, *slices]


def live(*cluster, driver_pods=None, **fields):
    snapshot = Snapshot.of(each for part in cluster for each in (part if isinstance(part, list) else [part]))
    return replace(snapshot, now=NOW, driver_pods=driver_pods, **fields)


def only(inputs, snapshot):
    (found,) = explain(inputs, snapshot, "team")
    return found


def where(expression, device_class="gpu.nvidia.com", **fields):
    return claim("c", request(device_class=device_class, where=expand(expression), **fields))


def with_legacy_holder(view, features, device):
    entry = replace(gpus.entry(catalog(view, features)[device], api="legacy"), pods=("uid-old",))
    return [*reported(replace(view, entries=(entry,)), features), bound(legacy_pod("old"))]


@EVERY_CLUSTER
@pytest.mark.parametrize("models", ["h100:1", "h100:2"])
@pytest.mark.parametrize("test", ["@.index == 99", "@.minor == 99", "@.architecture == 'Pascal'"])
def test_a_legacy_pod_is_blamed_only_for_a_gpu_that_the_selector_matches(features, models, test):
    cluster = with_legacy_holder(gpus.node(models), features, "gpu-0")
    says(explained(where(test), cluster), "selector")
    says(explained(where("@.minor == 0 && @.architecture == 'Hopper'"), cluster), "in-use", "team/old (legacy)")


@EVERY_CLUSTER
def test_a_partition_of_a_legacy_pod_is_in_use_and_not_absent(features):
    view = gpus.node([gpus.partitioned(gpus.gpu("h100", 0), ("3g.40gb", 4), ("2g.20gb", 0))])
    cluster = with_legacy_holder(view, features, "gpu-0-mig-3g40gb-9-4")
    says(explained(where("@.profile == '3g.40gb'", MIG), cluster), "in-use", "team/old")
    says(explained(where("@.profile == '1g.10gb'", MIG), cluster), "selector")


def test_the_report_of_an_earlier_release_leaves_a_selector_undecided():
    view = gpus.node("h100:2")
    entry = gpus.entry(catalog(view, Features())["gpu-0"], api="legacy")
    report = {0: {"held": [{"type": "gpu", "pods": ["uid-old"]}]}}
    found = explained(where("@.index == 99"), gpu_node(replace(view, entries=(entry,)), Features(), report=report))
    says(found, "unknown", "a/gpu-0")


def test_the_report_stays_small_and_a_claim_does_not_change_it():
    view = gpus.node("h100:8", GpuPolicy(shares=128))
    assert unpublished_devices(view, Features()) == {}
    ending = replace(gpus.entry(next(iter(catalog(view, Features()).values()))), state="releasing")
    assert unpublished_devices(replace(view, entries=(ending,)), Features()) == {}
    lost = replace(view, faults=tuple(Fault(gpu.uuid, "gpu-lost", "Lost.") for gpu in view.inventory.gpus))
    assert len(json.dumps(unpublished_devices(lost, Features()))) < 12_000
    says(explained(claim("c", request(device_class=SHARE, count=20)), reported(lost, Features())), "unhealthy", "Lost")


@pytest.mark.parametrize("policy", [GpuPolicy(exclude=True), GpuPolicy(apis=frozenset({"legacy"}))])
@EVERY_CLUSTER
def test_a_gpu_that_a_rule_keeps_from_claims(features, policy):
    cluster = reported(replace(gpus.node("h100:2"), policies={"GPU-1": policy}), features)
    says(explained(claim("c", request(count=2)), cluster), "excluded", "a/gpu-1", "`gpus:` rules")
    says(explained(claim("c", request(count=3)), cluster), "count")
    says(explained(claim("c", request(allocationMode="All")), cluster), "fits", "with gpu-0.")
    says(explained(claim("c"), cluster, held("x", "gpu-0")), "in-use", "team/x")


def test_a_gpu_that_a_rule_keeps_from_legacy_pods():
    view = replace(gpus.node("h100:2"), policies={"GPU-1": GpuPolicy(exclude=True)})
    says(explained(legacy_pod("p", 2), reported(view, **{"nvidia.com/gpu": "1"})), "excluded", "a/gpu-1")
    says(explained(legacy_pod("p", 3), reported(view, **{"nvidia.com/gpu": "1"})), "count")


@EVERY_CLUSTER
def test_shares_and_configs_need_what_the_node_cannot_do(features):
    view = replace(gpus.node("h100:2"), policies={"GPU-0": GpuPolicy(shares=2, enforce_mps=True)})
    obstacles = Obstacle("no-mps", "Set mps.enabled."), Obstacle("no-time-slice", "No nvidia-smi.")
    cluster = reported(replace(view, obstacles=obstacles), features)
    says(explained(claim("c", request(device_class=SHARE)), cluster), "no-mps", "Set mps.enabled.")
    says(explained(claim("c", config=[sharing(strategy="MPS")]), cluster), "no-mps", "Set mps.enabled.")
    sliced = sharing(strategy="TimeSlicing", timeSlicingConfig={"interval": "Long"})
    says(explained(claim("c", config=[sliced]), cluster), "prepare-failed", "No nvidia-smi.")
    says(explained(claim("c"), cluster), "fits")


@EVERY_CLUSTER
def test_shares_need_a_limit_that_the_node_cannot_set_or_that_is_too_small(features):
    view = replace(gpus.node("h100:1"), policies={"GPU-0": GpuPolicy(shares=2, enforce_cgroup=True)})
    cluster = reported(replace(view, obstacles=(Obstacle("no-limit", "Upgrade the driver.", "GPU-0"),)), features)
    says(explained(claim("c", request(device_class=SHARE)), cluster), "no-limit", "Upgrade the driver.")

    cluster = reported(gpus.node("l4:1", GpuPolicy(shares=100, enforce_cgroup=True)), features)
    says(explained(claim("c", request(device_class=SHARE)), cluster), "bad-config", "at least 256 MiB")
    says(explained(claim("c", request(device_class=SHARE, count=2)), cluster), "fits")


def test_a_pod_that_names_the_runtime_class_nvidia_is_told_of_the_helm_value():
    assert "runtimeClass.create=true" in refused('pod rejected: RuntimeClass "nvidia" not found').remedy
    cluster = reported(gpus.node("l4:1"))
    cluster[0].setdefault("status", {})["runtimeHandlers"] = [{"name": "runc"}]
    snapshot = live(cluster, named={("RuntimeClass", "", "nvidia"): {"handler": "nvidia"}})
    (cause,) = unknown_runtime(snapshot, SimpleNamespace(spec={"runtimeClassName": "nvidia"}), "a")
    assert "runtimeClass.create=true" in cause.remedy


def test_a_container_under_mps_reaches_one_daemon():
    cluster = reported(gpus.node("h100:2", GpuPolicy(shares=2, enforce_mps=True)))
    says(explained(claim("c", request(device_class=SHARE, count=3)), cluster), "bad-config", "shares of several GPUs")
    claims = [template(name, config=[sharing(strategy="MPS")]) for name in "ab"]
    says(explained([*claims, pod("p", templates=["a", "b"])], gpu_node()), "bad-config", "main cannot use all")
    apart = pod("p", container("one", claims=["a"]), container("two", claims=["b"]), templates=["a", "b"])
    says(explained([*claims, apart], gpu_node()), "fits")


def test_replicas_under_mps_lie_on_one_gpu():
    config = Config(replications=(Replication("nvidia.com/gpu", 3, None, None, True, False, "sharing"),))
    cluster = reported(gpus.node("h100:2"), config=config, **{"nvidia.com/gpu": "6"})
    says(explained(legacy_pod("p", 3), cluster), "fits")
    says(explained(legacy_pod("p", 4), cluster), "admission-failed", "lie on several GPUs")
    says(explained(legacy_pod("p", 3), cluster, bound(legacy_pod("old"))), "unknown", "whether one GPU")


def test_tolerating_a_fault_does_not_make_the_gpu_usable():
    cluster = reported(gpus.node("h100:1", faults=(Fault("GPU-0", "xid", "XID 79.", xid=79),)), NEWEST)
    says(explained(claim("c", request(tolerations=[{"operator": "Exists"}])), cluster), "unhealthy", "tolerations")


def test_a_pod_cannot_have_one_gpu_through_both_apis():
    wanted = claim_pod("p", limits={"nvidia.com/gpu": 1})
    says(explained(wanted, reported(gpus.node("h100:1"), **{"nvidia.com/gpu": "1"})), "in-use", "same GPU twice")
    says(explained(wanted, reported(gpus.node("h100:2"), **{"nvidia.com/gpu": "2"})), "fits")


def test_a_node_without_dra_gpu_spoils_good_news_for_pods_that_may_go_there():
    cluster = reported(gpus.node("h100:1")) + reported(gpus.node("h100:1"), name="b")
    says(only(claim_pod("p"), live(cluster, driver_pods=[driver_pod("a"), driver_pod("b")])), "fits")
    found = only(claim_pod("p"), live(cluster, driver_pods=[driver_pod("a")]))
    says(found, "no-driver", "may choose b")
    assert found.fits is None
    says(only(claim_pod("p", nodeSelector={HOSTNAME: "a"}), live(cluster, driver_pods=[driver_pod("a")])), "fits")
    unready = live(cluster, driver_pods=[driver_pod("a"), driver_pod("b", ready=False)])
    says(only(claim_pod("p"), unready), "unknown", "is not ready")
    full = live(cluster, held("x", "gpu-0"), held("y", "gpu-0", node="b"), driver_pods=[])
    says(only(claim_pod("p"), full), "no-driver", "has no pod on this node")


def test_nobody_is_told_to_wait_for_a_holder_that_does_not_exist():
    node, *slices = reported(gpus.node("h100:2"), **{"nvidia.com/gpu": "2"})
    node["status"]["allocatable"] = node["status"]["allocatable"] | {"nvidia.com/gpu": "0"}
    says(only([legacy_pod("p")], live(node, slices, driver_pod())), "unknown", "no pod or claim")
    says(only([legacy_pod("p")], live(node, driver_pods=[])), "no-driver", "Install dra-gpu")


def test_a_holder_in_terminating_is_named():
    holder = bound(pod("x", claims=["x"]))
    holder["metadata"]["deletionTimestamp"] = "2026-01-01T11:00:00Z"
    snapshot = live(gpu_node("h100:1"), held("x", "gpu-0"), holder)
    says(only(claim_pod("p"), snapshot), "in-use", "team/x is stuck in Terminating")
    says(only([holder], snapshot), "terminating", "should have gone by")
    holder["metadata"]["deletionTimestamp"] = "2026-01-01T13:00:00Z"
    says(only([holder], snapshot), "terminating", "has until")


@pytest.mark.parametrize("kind", ["Node", "Pod", "ResourceClaim", "DeviceClass", "DeviceTaintRule"])
def test_no_good_news_without_the_right_to_look(kind):
    found = only(claim_pod("p"), live(gpu_node(), forbidden=frozenset({kind})))
    says(found, "unknown", "could not check")
    assert found.fits is None


def test_another_drivers_claim_needs_no_container():
    channel = held("p", "channel-0", driver="compute-domain.nvidia.com")
    says(explained(bound(pod("p", container(), claims=["p"])), gpu_node(), channel), "running")
    says(explained(bound(pod("p", container(), claims=["p"])), gpu_node(), held("p", "gpu-0")), "gpu-unused")


def test_a_gpu_for_an_init_container_alone_gets_a_note():
    found = explained(
        [template("t"), pod("p", container(), templates=["t"], initContainers=[container("i", claims=["t"])])],
        gpu_node(),
    )
    assert (found.cause.kind, found.notes[0]) == ("fits", "Only the init container i gets a GPU.")


def ended(code, reason="Error"):
    return {"terminated": {"exitCode": code, "reason": reason}}


def since(time):
    return {"running": {"startedAt": f"2026-01-01T{time}Z"}}


@pytest.mark.parametrize(
    ("phase", "status", "kind", "words"),
    [
        ("Failed", {"state": ended(137, "OOMKilled")}, "not-gpu", "exit code 137 (OOMKilled)"),
        ("Succeeded", {"state": ended(0)}, "running", "Succeeded"),
        ("Running", {"state": since("11:59:50"), "lastState": ended(1)}, "not-gpu", "only just started"),
        ("Running", {"state": since("11:00:00"), "lastState": ended(1)}, "running", "gpu-0"),
        ("Pending", {"state": {"waiting": {"reason": "ImagePullBackOff"}}}, "not-gpu", "ImagePullBackOff"),
        ("Unknown", {"state": since("11:00:00")}, "unknown", "Unknown"),
    ],
)
def test_a_pod_is_fine_only_while_it_works(phase, status, kind, words):
    its_pod = bound(pod("p", claims=["p"]), phase, containerStatuses=[{"name": "main", **status}])
    says(only([its_pod], live(gpu_node(), held("p", "gpu-0"))), kind, words)


def warning(uid, reason, message):
    fields = {"type": "Warning", "reason": reason, "message": message, "lastTimestamp": "2026-01-01T11:00:00Z"}
    return {"kind": "Event", "metadata": {}, "involvedObject": {"uid": uid}, **fields}


def test_no_event_is_contradicted_or_passed_over():
    running, cluster = bound(pod("p", claims=["p"])), [*gpu_node(), held("p", "gpu-0")]
    says(explained(running, cluster, warning("uid-p", "GPUOutOfReach", "Not all.")), "bad-config", "Not all.")
    found = explained(running, cluster, warning("uid-p", "FailedMount", "No secret."))
    assert found.notes == ("Its last warning, FailedMount at 2026-01-01T11:00:00Z: No secret.",)
    its_template, pending = claim_pod("p")
    pending["metadata"]["uid"], its_template["metadata"]["namespace"] = "uid-p", "team"
    says(explained(pending, gpu_node(), its_template), "unknown", "has not decided")
    refusal = warning("uid-p", "FailedResourceClaimCreation", "exceeded quota: gpus")
    says(explained(pending, gpu_node(), its_template, refusal), "rejected", "exceeded quota: gpus")


def quota(hard, used=0, **spec):
    made = core("ResourceQuota", "gpus", spec={"hard": {DEVICES: hard}, **spec}, status={"used": {DEVICES: used}})
    return made | {"metadata": {"name": "gpus", "namespace": "team", "uid": "q"}}


@pytest.mark.parametrize(
    ("wanted", "charged"),
    [
        (request(count=2), 2),
        (request(allocationMode="All"), 32),
        (first_available(alternative("a", count=3), alternative("b"), alternative("c", MIG, 5)), 3),
    ],
)
def test_a_quota_is_charged_for_the_most_that_all_pods_could_get(wanted, charged):
    its_template, its_pod = claim_pod("p", wanted)
    inputs, cluster = [its_template, job(its_pod, 2)], gpu_node("h100:4") + gpu_node("h100:4", name="b")
    says(explained(inputs, cluster, quota(2 * charged + 1, 1)), "fits")
    says(explained(inputs, cluster, quota(2 * charged, 1)), "rejected", f"2 pods need {2 * charged} more")


def test_quotas_that_we_cannot_add_up():
    inputs = [job(legacy_pod("p"), 2)]
    scoped = quota(0) | {"spec": {"hard": {"pods": 1}, "scopes": ["BestEffort"]}}
    says(explained(inputs, gpu_node(**{"nvidia.com/gpu": "2"}), scoped), "unknown", "scopes")
    hidden = live(gpu_node(**{"nvidia.com/gpu": "2"}), forbidden=frozenset({"ResourceQuota"}))
    says(only(inputs, hidden), "unknown", "resourcequotas")


def test_replicas_need_cpu_and_room_apart_too():
    cluster = gpu_node(**{"nvidia.com/gpu": "8", "cpu": "8"})
    busy = bound(pod("busy", limits={"cpu": "1500m"}))
    hungry = pod("p", limits={"nvidia.com/gpu": 1, "cpu": 2})
    says(explained(deployment(hungry, 4), cluster), "fits")
    says(explained(deployment(hungry, 4), cluster, busy), "replicas", "3 of its 4", "CPU")
    term = {"topologyKey": HOSTNAME, "labelSelector": {"matchLabels": {"app": "p"}}}
    loner = legacy_pod("p", affinity={"podAntiAffinity": {REQUIRED: [term]}})
    says(explained(deployment(loner, 2), cluster), "replicas", "1 of its 2")
    says(explained(deployment(loner, 2), cluster, gpu_node(name="b", **{"nvidia.com/gpu": "1"})), "fits")


@pytest.mark.parametrize(("value", "kind"), [("1,0", "fits"), ("2", "gpu-unused"), ("GPU-0", "fits")])
def test_an_index_beyond_the_containers_gpus_hides_them(value, kind):
    its_template, its_pod = claim_pod("p", request(count=2))
    its_pod["spec"]["containers"][0]["env"] = [{"name": "CUDA_VISIBLE_DEVICES", "value": value}]
    says(explained([its_template, its_pod], gpu_node()), kind)


def test_an_ephemeral_volume_needs_its_class():
    volume = {"name": "v", "ephemeral": {"volumeClaimTemplate": {"spec": {"storageClassName": "fast"}}}}
    snapshot = live(gpu_node(), named={("StorageClass", "", "fast"): None})
    says(only(claim_pod("p", volumes=[volume]), snapshot), "unknown", "no StorageClass fast")


def test_so_does_a_stateful_sets_volume():
    its_template, its_pod = claim_pod("p")
    stateful = deployment(its_pod) | {"kind": "StatefulSet"}
    stateful["spec"]["volumeClaimTemplates"] = [{"metadata": {"name": "v"}, "spec": {"storageClassName": "fast"}}]
    snapshot = live(gpu_node(), named={("StorageClass", "", "fast"): None})
    says(only([its_template, stateful], snapshot), "unknown", "no StorageClass fast")


def test_a_suspended_job_and_rivals_in_one_file():
    its_template, its_pod = claim_pod("p")
    says(explained([its_template, job(its_pod, suspend=True)], gpu_node()), "not-gpu", "suspended")
    found = explain(claim_pod("a") + claim_pod("b"), live(gpu_node("h100:1")), "team")
    assert ["judged alone" in item.notes[-1] for item in found] == [True, True]


def test_a_daemon_set_needs_room_on_every_node():
    its_template, its_pod = claim_pod("p")
    inputs, cluster = (
        [its_template, deployment(its_pod) | {"kind": "DaemonSet"}],
        gpu_node() + gpu_node("l4:1", name="b"),
    )
    says(explained(inputs, cluster), "fits")
    says(explained(inputs, cluster, held("x", "gpu-0", node="b")), "replicas", "no room on b")


def test_what_the_scheduler_tests_and_we_do_not_is_unknown():
    rule = {"maxSkew": 1, "topologyKey": HOSTNAME, "whenUnsatisfiable": "DoNotSchedule"}
    wanted = claim_pod("p", topologySpreadConstraints=[rule])
    says(explained(wanted, gpu_node(), gpu_node(name="b")), "unknown", "topologySpreadConstraint")


def test_a_volume_ties_a_pod_to_its_zone():
    its_template, its_pod = claim_pod("p", volumes=[{"name": "v", "persistentVolumeClaim": {"claimName": "data"}}])
    term = {"matchExpressions": [{"key": HOSTNAME, "operator": "In", "values": ["b"]}]}
    volume = core("PersistentVolume", "disk", spec={"nodeAffinity": {"required": {"nodeSelectorTerms": [term]}}})
    data = core("PersistentVolumeClaim", "data", spec={"volumeName": "disk"}, status={"phase": "Bound"})
    inputs = [its_template, its_pod, volume, data]
    says(explained(inputs, gpu_node()), "not-gpu", "PersistentVolume disk")
    says(explained(inputs, gpu_node(), gpu_node(name="b")), "fits", "b has room")


def test_a_file_may_bring_a_limit_range_that_no_dry_run_knows():
    says(only([*claim_pod("p"), core("LimitRange", "sizes")], live(gpu_node())), "unknown", "LimitRange sizes")


def owned(found, uid, owner=None, **fields):
    metadata = {"namespace": "team", "uid": uid, "ownerReferences": [{"uid": owner}] if owner else []}
    return found | {"metadata": found["metadata"] | metadata} | fields


def test_a_rollout_that_cannot_create_pods_is_not_fine_for_having_its_old_ones():
    failure = {"type": "ReplicaFailure", "status": "True", "message": "exceeded quota: gpus"}
    members = [owned(core("ReplicaSet", "web-1"), "rs", "d"), owned(bound(legacy_pod("web-1-a")), "p", "rs")]
    cluster = live(
        gpu_node(**{"nvidia.com/gpu": "2"}),
        members,
        owned(bound(legacy_pod("other")), "o", "x", spec={"containers": []}),
    )

    def kinds(**status):
        family = Family.of(owned(deployment(legacy_pod("web")), "d", status=status), members + cluster.all("Pod")[1:])
        return [(item.name, item.cause.kind) for item in explain_family(family, cluster, "team")]

    assert kinds() == [("web-1-a", "running")]
    assert kinds(conditions=[failure]) == [("web", "rejected"), ("web-1-a", "running")]


def test_a_job_is_judged_by_how_it_ended():
    def kind(condition):
        its_job = owned(job(legacy_pod("j")), "j", status={"conditions": [{"type": condition, "status": "True"}]})
        return [item.cause.kind for item in explain_family(Family.of(its_job, []), live(gpu_node()), "team")]

    assert (kind("Complete"), kind("Failed")) == (["running"], ["not-gpu"])
