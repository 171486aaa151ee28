"""Values that were written for NVIDIA's charts or for an earlier release, on a real cluster."""

import json
import random
import re
import subprocess

import pytest
import yaml

from dra_gpu.core.config.parse import parse_config
from tests.cluster.chart import CHART, NAMESPACE, RELEASE, merged
from tests.cluster.image import ROOT
from tests.cluster.manifests import SHARE, claim_pod, legacy_pod, request
from tests.cluster.partitions import shown
from tests.cluster.test_chart_rendering import template
from tests.releases import RELEASES, in_history
from tests.waiting import wait_for

pytest_plugins = ["tests.cluster.chart"]
pytestmark = pytest.mark.cluster(containerd=2)

PUBLISHED = yaml.safe_load((ROOT / "tests/cluster/published_values.yaml").read_text())
RESOURCES = {"resources": [{"name": "nvidia.com/gpu", "replicas": 3}]}
MPS_CONFIG = yaml.safe_dump({"version": "v1", "sharing": {"mps": RESOURCES}})
CONFIGMAPS = {"sliced": {"any": yaml.safe_dump({"sharing": {"timeSlicing": RESOURCES}})}, "split": {"any": MPS_CONFIG}}
# The simulator's MPS program starts Python for every command, which the pod's usual share of a busy CPU starves.
MPS_CPU = {"mps": {"resources": {"requests": {"cpu": "1"}}}}
NO_POD = "WARNING: dra-gpu has no pod, so"


def manifest(kind, name, **fields):
    return {"apiVersion": "v1", "kind": kind, "metadata": {"name": name}, **fields}


@pytest.fixture
def install(cluster, namespace):
    """Installs values where a quota keeps pods from being made, and returns Helm's result and the DaemonSets."""
    namespace.create(manifest("ResourceQuota", "no-pods", spec={"hard": {"pods": "0"}}))
    namespace.create(*(manifest("ConfigMap", name, data=data) for name, data in CONFIGMAPS.items()))

    def helm(*arguments, **options):
        return cluster.run("helm", *arguments, f"--namespace={namespace.name}", **options)

    def run(values):
        result = helm("install", RELEASE, CHART, "--values=-", stdin=json.dumps(values), check=False)
        daemonsets = {each["metadata"]["name"]: each for each in namespace.items("daemonsets")}
        if result.returncode == 0 or daemonsets:
            helm("uninstall", RELEASE)
        return result, daemonsets

    return run


@pytest.mark.long
def test_published_shapes_install_or_are_refused_with_the_fix(install):
    for name, case in PUBLISHED.items():
        result, daemonsets = install(case["values"])
        if "refused" in case:
            assert result.returncode and case["refused"] in result.stderr and not daemonsets, (name, result.stderr)
            continue
        assert result.returncode == 0, (name, result.stderr)
        notes, says = result.stdout.partition("NOTES:")[2], case.get("says", "")
        assert re.findall(r"^  ([\w.-]+): ", notes, re.M) == case.get("noted", []), name
        assert says in notes and (says or "WARNING" not in notes), (name, notes)
        assert (f"{RELEASE}-mps" in daemonsets) == case.get("mps", False), name

        container = daemonsets[RELEASE]["spec"]["template"]["spec"]["containers"][0]
        assert (container["image"], container["securityContext"]["privileged"]) == ("registry.example/dra-gpu:0.1.0", 1)
        variables = {each["name"]: each.get("value", "") for each in container["env"]}
        for text in case["values"].get("config", {}).get("map", {"": ""}).values():
            parse_config(text.encode(), name, variables)


def test_the_notes_name_a_taint_that_keeps_the_pod_away(install, cluster, node):
    taint = {"key": "sku", "value": "gpu", "effect": "NoSchedule"}
    cluster.api.patch("nodes", node.name, {"spec": {"taints": [taint]}})
    try:
        assert "do not tolerate: sku." in install({})[0].stdout
        assert NO_POD in install({"tolerations": [taint | {"value": "cpu"}]})[0].stdout
        assert "WARNING" not in install({"tolerations": [taint]})[0].stdout
    finally:
        cluster.api.patch("nodes", node.name, {"spec": {"taints": None}})


def test_an_upgrade_keeps_a_tag_like_nvidias_for_somebody_who_numbers_their_own_builds(install, cluster, namespace):
    def image_with(tag):
        flags = (f"--namespace={namespace.name}", f"--set=image.repository=own.example/gpu,image.tag={tag}")
        cluster.run("helm", "upgrade", "--install", RELEASE, CHART, *flags)
        return namespace.get("daemonsets", RELEASE)["spec"]["template"]["spec"]["containers"][0]["image"]

    tags = [image_with(tag).partition(":")[2] for tag in ("v0.17.0", "v0.1.0", "v26.1.0")]
    cluster.run("helm", "uninstall", RELEASE, f"--namespace={namespace.name}")
    assert tags == ["0.1.0", "v0.1.0", "v26.1.0"]


CHOICES = {
    "resources": [None, [], {"limits": {"cpu": 0.1, "memory": "1e8"}}, {"requests": None, "limits": {"memory": 3e8}}],
    "mps": [None, {"enabled": True, "resources": {"limits": {"cpu": "10m", "memory": "32Mi"}}}, {"enabled": None}],
    "securityContext": [None, {"allowPrivilegeEscalation": False}, {"privileged": False, "runAsUser": 1000}],
    "podSecurityContext": [[], {"capabilities": {"add": ["SYS_ADMIN"]}, "fsGroup": 2000}],
    "updateStrategy": [
        *({"type": "OnDelete", "rollingUpdate": {"maxSurge": 1}}, {"type": None, "rollingUpdate": None}),
        *({"rollingUpdate": {"maxSurge": "10%", "maxUnavailable": each}} for each in (0, "0%", None, 1)),
    ],
    "tolerations": [{}, [{"operator": "Exists", "key": None}], [{"key": "a", "value": ""}], [{"effect": "NoExecute"}]],
    "affinity": [None, {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": None}}],
    "nodeSelector": [{"a": None, "b": ""}, {"feature.node.kubernetes.io/pci-10de.present": "true"}, []],
    "podLabels": [{"app.kubernetes.io/name": "other"}, {"team": "007"}],
    "env": [[{"name": "A", "value": None}, {"name": "A", "value": "1"}], {}],
    "image": [None, {"tag": 20260101}, {"repository": None, "pullPolicy": None}],
    "metrics": [None, {"port": None, "dashboard": {"enabled": True, "labels": None}}],
    "kubeletPlugin": [None, {"containers": {"gpus": None}, "metrics": {"gpuHttpEndpoint": ""}, "tolerations": []}],
    "devicePlugin": [{"containers": {"main": {"env": {}}}}, {"enabled": False, "containers": None}],
    "config": [None, {"map": {"a": None, "b": {"gpus": [{"shares": 2, "enforce": "mps"}]}}}, {"map": {"a": "- x"}}],
    "fullnameOverride": ["123", "true", "x" * 63],
    "cdiRoot": [None, "/etc/cdi/", "/var/lib/kubelet/plugins"],
    "simulation": [{"gpus": "rtxpro6000:2,l4", "path": None}],
    "overruled": ["a stray key", {"a": [None]}],
}


@pytest.mark.parametrize("seed", [1, *(pytest.param(seed, marks=pytest.mark.long) for seed in range(2, 6))])
def test_accepted_values_give_objects_that_the_api_server_accepts(seed, cluster):
    generator, accepted = random.Random(seed), 0
    for _ in range(30):
        values = {key: generator.choice(CHOICES[key]) for key in generator.sample(sorted(CHOICES), 8)}
        result = template(json.dumps(values), "--namespace=default")
        if result.returncode:
            assert "execution error at" in result.stderr, (values, result.stderr)  # the chart's own `fail`
            continue
        accepted += 1
        for each in yaml.safe_load_all(result.stdout):
            if each and not each["kind"].startswith("Validating"):  # they are slow, and only their names vary
                cluster.api.create(each, each["metadata"].get("namespace"), dryRun="All", fieldValidation="Strict")
    assert accepted >= 15


def mps_pod_and_daemon(chart):
    return chart.pod("mps")["metadata"]["uid"], shown(chart.gpus)[0]["mps"]["pid"]


@pytest.mark.long
def test_the_device_plugins_values_serve_mps_and_upgrade_under_a_client(make_chart, node, namespace):
    values = MPS_CPU
    for name in "default affinity of the DRA chart", "hardened container", "homelab with a runtime class":
        values = merged(values, PUBLISHED[name]["values"])
    tolerations = [{"key": "dedicated", "value": "", "effect": "NoSchedule"}]  # the API server drops the empty value
    chart = make_chart("rtxpro6000", MPS_CONFIG, values | {"tolerations": tolerations})
    chart.install("--wait", "--timeout=3m", wait=False)
    assert len(chart.pods()) == len(chart.pods("mps")) == 1
    node.wait_allocatable(3)
    namespace.run(legacy_pod("client"))
    before, driver = mps_pod_and_daemon(chart), chart.pod()["metadata"]["uid"]

    # The client outlives the config that admitted it.
    chart.values = merged(chart.values, {"podAnnotations": {"a": "b"}, "config": {"map": {"default": "version: v1"}}})
    chart.install("--wait", "--timeout=3m")
    assert chart.pod()["metadata"]["uid"] != driver and "mps.keepPodSpec=false" in chart.notes
    assert mps_pod_and_daemon(chart) == before

    def mps_template(values):
        chart.upgrade(values, wait=False)
        return chart.api.get("daemonsets", f"{RELEASE}-mps", NAMESPACE)["spec"]["template"]

    assert mps_template({"mps": {"keepPodSpec": False}})["metadata"]["annotations"] == {"a": "b"}
    assert mps_pod_and_daemon(chart) == before
    more = [*tolerations, {"key": "spot", "operator": "Exists"}]
    assert len(mps_template({"mps": {"keepPodSpec": True}, "tolerations": more})["spec"]["tolerations"]) == 2
    chart.wait_ready()


@pytest.mark.parametrize("flag", ["--reuse-values", pytest.param("--reset-then-reuse-values", marks=pytest.mark.long)])
def test_the_released_chart_upgrades_with_its_values(flag, make_chart, tmp_path):
    commit = RELEASES["0.1.0"]
    if not in_history(commit):
        pytest.skip(f"this checkout lacks {commit[:7]}. Clone the repository with its history")
    archive = subprocess.check_output(["git", "archive", commit, "deploy/helm"], cwd=ROOT)
    subprocess.run(["tar", "--extract", f"--directory={tmp_path}"], input=archive, check=True)
    # A new install with these shares is refused on this cluster, but the release accepted them.
    chart = make_chart("l4", values={"mps": {"enabled": True}, "consumableShares": "memory"})
    released = tmp_path / "deploy/helm/dra-gpu"
    chart.helm("install", RELEASE, released, "--create-namespace", "--values=-", stdin=json.dumps(chart.values))
    chart.wait_ready()
    before = chart.pod("mps")["metadata"]["uid"]

    notes = chart.helm("upgrade", RELEASE, CHART, flag, "--set=podLabels.a=b", "--wait", "--timeout=3m").stdout
    chart.wait_ready()
    assert (chart.pod()["metadata"]["labels"]["a"], chart.pod("mps")["metadata"]["uid"]) == ("b", before)
    assert ("claims get whole GPUs" in notes) == (chart.cluster.options.minor < 36)


def asking(**amounts):
    return request(capacity={"requests": amounts})


# The requests of NVIDIA's demos for each setting. All must share one L4, and the last must then find it full.
DEMOS = {
    "4": ([request(), asking(shares=1), asking(memory="2Gi"), request(device_class=SHARE)], request()),
    "memory": ([asking(memory="4Gi"), asking(memory="4Gi"), asking(memory="2Gi")], request()),
    "unlimited": ([request(), request(), asking(memory="20Gi")], asking(memory="4Gi")),
}


@pytest.mark.parametrize("shares", DEMOS)
def test_nvidias_consumable_shares_are_served_or_refused_with_the_reason(shares, make_chart, cluster, node, namespace):
    chart = make_chart("l4", values={"consumableShares": shares, "featureGates": {"ConsumableShares": True}})
    if shares != "4" and cluster.options.minor < 35:
        result = chart.helm("install", RELEASE, CHART, "--values=-", stdin=json.dumps(chart.values), check=False)
        assert result.returncode and "needs Kubernetes 1.35 or later" in result.stderr
        return
    chart.install()
    fitting, too_much = DEMOS[shares]
    names = [f"share-{number}" for number in range(len(fitting))]
    namespace.create(*map(claim_pod, names, fitting))
    assert [namespace.gpus_in(namespace.wait_running(name)) for name in names] == [[0]] * len(names)
    node.wait_allocatable(0)
    namespace.wait_pending(namespace.create(claim_pod("late", too_much)))
    namespace.delete(*names)
    wait_for(lambda: namespace.phase("late") == "Running", "the GPU to have room", every=0.3)


@pytest.mark.long
@pytest.mark.parametrize("name", [name for name, case in PUBLISHED.items() if not {"refused", "says"} & set(case)])
def test_published_shapes_give_a_pod_that_serves(name, make_chart, cluster, namespace):
    chart = make_chart("l4", values=MPS_CPU)
    chart.values = merged(PUBLISHED[name]["values"], chart.values)
    cluster.api.apply(manifest("Namespace", NAMESPACE))
    for configmap, data in CONFIGMAPS.items():
        cluster.api.apply(manifest("ConfigMap", configmap, data=data), NAMESPACE)
    chart.install()
    assert namespace.gpus_in(namespace.run(legacy_pod("legacy"))) == [0]
