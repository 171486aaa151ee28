"""A seed breaks a working pod in every way that we know. `explain` must name each cause, and call none of them fine."""

import contextlib
import json
import random
import re
import sys

import pytest

from dra_gpu.explain.findings import FINE
from dra_gpu.sim import control
from dra_gpu.sim.cluster.api import ApiError
from tests.cluster import breakages
from tests.cluster.breakages import FAILED, FIRST_OWN, HELD, HELD_PORT, SPARE, WAYS, Case, core, on_gpu
from tests.cluster.manifests import claim, claim_pod, deployment, job, legacy_pod
from tests.cluster.namespace import WORKLOADS
from tests.waiting import wait_for

pytest_plugins = ["tests.cluster.chart"]

# One process runs many commands, which spares each the start of Python.
MANY_COMMANDS = """
import json, sys
from click.testing import CliRunner
from dra_gpu.cli.explain import command
results = [CliRunner().invoke(command, [*words, "-o", "json"]) for words in json.load(sys.stdin)]
print(json.dumps([[each.exit_code, each.stdout, each.stderr + repr(each.exception)] for each in results]))
"""
CLUSTER_WIDE = ("RuntimeClass", "ValidatingAdmissionPolicy", "ValidatingAdmissionPolicyBinding", "DeviceClass")


def explain_all(cluster, commands):
    """For each command its first item's kind, and all its text. The exit status must agree with the kind."""
    done = cluster.run(sys.executable, "-c", MANY_COMMANDS, stdin=json.dumps(list(commands.values())))
    found = {}
    for name, (status, output, error) in zip(commands, json.loads(done.stdout), strict=True):
        assert output, (name, error)
        items = json.loads(output)["items"]
        kind = next((item["cause"]["kind"] for item in items if item["cause"]["kind"] not in FINE), None)
        assert status == int(kind is not None), name
        item = next(item for item in items if kind in (None, item["cause"]["kind"]))
        notes = item["notes"] if kind is None else ()  # a cause must be named outside the notes, which only quote
        found[name] = item["cause"]["kind"], " ".join([item["cause"]["summary"], item["cause"]["remedy"], *notes])
    return found


def assert_named(found, expected):
    wrong = {
        name: (found[name], e) for name, e in expected.items() if found[name][0] != e[0] or e[1] not in found[name][1]
    }
    assert not wrong, "\n".join(f"{name}: said {said}, expected {e}" for name, (said, e) in wrong.items())


def as_file(cluster, name, namespace, objects):
    path = cluster.folder / f"{name}.json"
    path.write_text(json.dumps({"apiVersion": "v1", "kind": "List", "items": objects}))
    return ["-n", namespace.name, "-f", str(path)]


def refusal(namespace, manifest, **query):
    try:
        namespace.api.create(manifest, namespace.name, **query)
    except ApiError as error:
        return str(error)
    return ""


@pytest.fixture
def cluster_wide(cluster):
    made = []
    yield made
    for each in made:
        cluster.api.delete(each["kind"], each["metadata"]["name"])


def wait_for_admission(case):
    """The API server's caches learn of quotas and policies some time after they were created."""
    probe = claim("probe") if case.way.refuses == "claim" else case.pod
    if case.way.refuses:
        wait_for(lambda: case.way.evidence in refusal(case.namespace, probe, dryRun="All"), f"{case.name} to refuse")
    elif case.before:
        wait_for(lambda: not refusal(case.namespace, probe, dryRun="All"), f"{case.name} to admit its pod")


def wait_for_evidence(cluster, cases):
    """Until Kubernetes itself shows that each case has run into its fault."""
    left = list(cases)

    def shown():
        pods, events = cluster.api.items("pods"), cluster.api.items("events", fieldSelector="type=Warning")
        for case in list(left):
            own = [each for each in pods + events if each["metadata"]["namespace"] == case.namespace.name]
            texts = (
                json.dumps(each["status"]) if "status" in each else each["reason"] + each["message"] for each in own
            )
            if re.search(case.way.evidence, " ".join([case.errors, *texts])):
                left.remove(case)
        return not left

    try:
        wait_for(shown, "each case's evidence", seconds=300, every=1)
    except AssertionError as error:
        raise AssertionError(f"no evidence of {[case.name for case in left]}") from error


def has_usable_gpu(namespace):
    """Whether all its pods are ready and see a GPU, from inside their containers."""

    def works(pod):
        if not any(c["type"] == "Ready" and c["status"] == "True" for c in pod["status"].get("conditions", ())):
            return False
        script = 'ls /dev/nvidia[0-9]* && [ "${CUDA_VISIBLE_DEVICES-0}" ] && sleep 0.1'
        return namespace.exec(pod, "sh", "-c", script, check=False).returncode == 0

    return sum(map(works, namespace.items("pods")))


@pytest.mark.parametrize("seed", [1, *(pytest.param(seed, marks=pytest.mark.long) for seed in range(2, 5))])
def test_names_the_cause_of_each_broken_pod(cluster, node, namespace, make_namespace, start_driver, cluster_wide, seed):
    chance = random.Random(seed)
    ways = chance.sample(WAYS, len(WAYS))
    own = iter(range(FIRST_OWN, FIRST_OWN + len(ways)))
    cases = [Case(way, chance, next(own) if way.binds else SPARE) for way in ways]
    driver = start_driver(f"l4:{next(own)}", breakages.CONFIG)
    control.xid(driver.gpus, FAILED, 79)
    node.wait_allocatable(40)
    holder = claim_pod("holder", on_gpu(HELD), hostNetwork=True)
    holder[1]["metadata"]["labels"] = {"role": "holder"}
    holder[1]["spec"]["containers"][0]["ports"] = [{"containerPort": HELD_PORT}]
    namespace.create(holder, legacy_pod("old"))
    for case in cases:
        case.namespace = make_namespace(case.namespace_labels)
        for each in case.before:
            case.namespace.create(each)
            cluster_wide += [each] if each["kind"] in CLUSTER_WIDE else []
    for case in cases:
        wait_for_admission(case)
    for name in "holder", "old":
        namespace.wait_running(name)

    def is_reported():
        gpus = json.loads(node.get()["metadata"]["annotations"]["gpu.nvidia.com/status"])["gpus"]
        return gpus[0]["held"] and gpus[FAILED]["faults"] and not {"gpu-0", f"gpu-{FAILED}"} & node.devices().keys()

    wait_for(is_reported)
    files = {case.name: as_file(cluster, case.name, case.namespace, case.objects()) for case in cases}
    expected = {case.name: (case.way.kind, case.way.words) for case in cases}
    assert_named(explain_all(cluster, files), {c.name: c.way.beforehand or expected[c.name] for c in cases})
    assert {pod["metadata"]["name"] for pod in cluster.api.items("pods")} == {"holder", "old"}, "a dry run made a pod"

    for case in cases:
        case.errors = " ".join(filter(None, (refusal(case.namespace, each) for each in case.objects())))
    wait_for_evidence(cluster, cases)
    stored = {c.name: ["-n", c.namespace.name, f"{c.owner}/{c.name}"] for c in cases if not c.errors}
    found = explain_all(cluster, stored)
    assert_named(found, {name: expected[name] for name in stored})
    fine = {name for name in found if found[name][0] in FINE}
    working = {case.name for case in cases if has_usable_gpu(case.namespace) == case.replicas}
    assert fine == working - {"crash-loop"} == breakages.HARMLESS.keys()  # that one can be caught in the act

    listed = cluster.run(sys.executable, "-m", "dra_gpu", "explain", "-A", "-o", "json", check=False).stdout
    namespaces = {item["namespace"] for item in json.loads(listed)["items"]}
    assert {c.namespace.name for c in cases if c.name in stored and c.way.kind == "rejected"} <= namespaces

    for case in cases:  # all at once, because the fixture waits for one namespace after the other
        for kind in WORKLOADS:
            cluster.api.delete(kind, None, case.namespace.name)


@pytest.mark.cluster(containerd=2)
@pytest.mark.long
def test_names_what_breaks_every_pod_of_a_node(cluster, node, namespace, install_chart):
    chart, where = install_chart("l4:3"), ["-n", namespace.name]
    node.wait_allocatable(3)
    namespace.run(claim_pod("ending"))
    namespace.run(claim_pod("running"))
    files = {
        "claim": as_file(cluster, "claim", namespace, claim_pod("new")),
        "limit": as_file(cluster, "limit", namespace, [legacy_pod("new")]),
    }

    def all_say(kind, words, commands=files):
        assert_named(explain_all(cluster, commands), dict.fromkeys(commands, (kind, words)))

    def set_taints(*taints):
        cluster.api.patch("nodes", node.name, {"spec": {"taints": list(taints)}})

    node.wait_allocatable(1)
    all_say("fits", node.name)
    with node.cordoned():
        all_say("node-unavailable", "cordoned")
    wait_for(lambda: not node.get()["spec"].get("taints"), "the cordon's taint to go")
    set_taints({"key": "nvidia.com/gpu", "effect": "NoSchedule"})
    all_say("node-taint", "nvidia.com/gpu:NoSchedule")
    set_taints()

    handler = core("RuntimeClass", "nvidia", "node.k8s.io/v1", handler="nvidia")
    objects = [handler, legacy_pod("new", runtimeClassName="nvidia")]
    all_say("not-gpu", "lacks the handler nvidia", {"handler": as_file(cluster, "handler", namespace, objects)})

    chart.stop()
    namespace.delete("ending", wait=False)
    namespace.create(claim_pod("waiting", on_gpu(0, count=2)))
    namespace.wait_pending("waiting")
    all_say(
        "no-driver",
        "dra-gpu has no pod on this node",
        files | {"running": [*where, "running"], "waiting": [*where, "waiting"]},
    )
    all_say("terminating", "kubelet needs dra-gpu to release", {"ending": [*where, "po", "ending"]})
    namespace.delete("waiting")

    cluster.api.patch("pods", "running", {"metadata": {"finalizers": ["example.com/keep"]}}, namespace.name)
    chart.start()
    namespace.delete("running", wait=False)
    namespace.wait_ended("running")
    all_say("terminating", "example.com/keep", {"running": [*where, "running"]})
    cluster.api.patch("pods", "running", {"metadata": {"finalizers": None}}, namespace.name)

    namespace.empty()
    chart.uninstall()
    all_say("no-driver", "Install dra-gpu", {"limit": files["limit"]})
    all_say("missing-class", "Install the chart", {"claim": files["claim"]})


@pytest.mark.long
def test_replicas_under_mps_fit_only_while_there_is_an_mps_daemon(cluster, node, namespace, start_driver):
    config = {"version": "v1", "sharing": {"mps": {"resources": [{"name": "nvidia.com/gpu", "replicas": 3}]}}}
    driver, where = start_driver("l4:1", config), ["-n", namespace.name]
    wait_for(lambda: node.capacity() == 3 and not node.allocatable(), "the replicas to be listed")
    wait_for(lambda: "withheld" in str(node.get()["metadata"]["annotations"]), "the node's report")
    files = {name: as_file(cluster, name, namespace, [legacy_pod(name, n)]) for name, n in (("one", 1), ("two", 2))}
    namespace.wait_pending(namespace.create(legacy_pod("early")))
    found = explain_all(cluster, files | {"early": [*where, "early"]})
    assert_named(found, dict.fromkeys(found, ("no-mps", "mps.enabled=true")))

    with driver.mps_pod():
        assert namespace.gpus_in(namespace.wait_running("early")) == [0]
        found = explain_all(cluster, files | {"early": [*where, "early"]})
        namespace.delete("early")
    assert_named(found, {"one": ("fits", "room"), "two": ("admission-failed", "Ask for 1"), "early": ("running", "1")})


def test_a_user_with_few_rights_is_told_what_was_not_checked(cluster, node, namespace, start_driver, cluster_wide):
    start_driver("l4:2")
    namespace.run(claim_pod("running"))
    rbac, account = "rbac.authorization.k8s.io/v1", {"kind": "ServiceAccount", "namespace": namespace.name}
    kinds = ["pods", "nodes", "events", "resourcequotas", "resourceslices", "deviceclasses", "resourceclaims"]
    kinds += ["resourceclaimtemplates", "devicetaintrules"]

    def user(name, readable, verbs):
        rule = {"apiGroups": ["*"], "resources": readable, "verbs": verbs}
        binding = {"subjects": [account | {"name": name}], "roleRef": {"kind": "ClusterRole", "name": name}}
        roles = [core("ClusterRole", name, rbac, rules=[rule]), core("ClusterRoleBinding", name, rbac, **binding)]
        namespace.create(core("ServiceAccount", name), roles)
        cluster_wide.extend(roles)
        token = cluster.run("kubectl", "create", "token", name, "-n", namespace.name).stdout.strip()
        kubeconfig = json.loads(cluster.kubeconfig.read_text())
        kubeconfig["users"][0]["user"] = {"token": token}
        (cluster.folder / name).write_text(json.dumps(kubeconfig))

        def has_its_rights():
            with contextlib.suppress(ApiError), contextlib.closing(cluster.api.with_token(token)) as api:
                return api.items("pods")

        wait_for(has_its_rights)
        return ["--kubeconfig", str(cluster.folder / name)]

    viewer, author = user("viewer", kinds, ["get", "list"]), user("author", kinds, ["get", "list", "create"])
    no_nodes = user("no-nodes", [kind for kind in kinds if kind != "nodes"], ["get", "list", "create"])
    plain, secret = claim_pod("new"), claim_pod("new", volumes=[{"name": "v", "secret": {"secretName": "licence"}}])
    plain, secret = (as_file(cluster, name, namespace, each) for name, each in (("plain", plain), ("secret", secret)))
    running = ["-n", namespace.name, "running"]
    cases = {
        "author": (author + plain, "fits", node.name),
        "viewer": (viewer + plain, "unknown", "needs the right to create pods"),
        "secret": (author + secret, "unknown", "could not check the Secret licence"),
        "no nodes": (no_nodes + plain, "unknown", "could not check the nodes"),
        "viewer, running": (viewer + running, "running", "gpu-"),
        "no nodes, running": (no_nodes + running, "unknown", "the health of its GPUs"),
    }
    found = explain_all(cluster, {name: case[0] for name, case in cases.items()})
    assert_named(found, {name: case[1:] for name, case in cases.items()})


def test_takes_kubectls_names_for_controllers_and_custom_resources(cluster, namespace, start_driver, cluster_wide):
    start_driver("l4:3")
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    names = {"kind": "JobSet", "plural": "jobsets", "shortNames": ["js"]}
    versions = [{"name": "v1alpha2", "served": True, "storage": True, "schema": schema}]
    spec = {"group": "jobset.x-k8s.io", "scope": "Namespaced", "names": names, "versions": versions}
    definition = core("CustomResourceDefinition", "jobsets.jobset.x-k8s.io", "apiextensions.k8s.io/v1", spec=spec)
    template, its_pod = claim_pod("train")

    def job_set(name, *counts):
        jobs = [{"name": f"r{i}", "template": {"spec": job(its_pod, n)["spec"]}} for i, n in enumerate(counts)]
        return core("JobSet", name, "jobset.x-k8s.io/v1alpha2", spec={"replicatedJobs": jobs})

    def file(name, *objects):
        return as_file(cluster, name, namespace, [template, *objects])

    early = explain_all(cluster, {"early": file("early", job_set("early", 1))})
    assert_named(early, {"early": ("rejected", "does not serve JobSet")})
    cluster_wide.append(cluster.api.create(definition))

    def is_served():
        with contextlib.suppress(ApiError):
            return cluster.api.resource("JobSet") and not refusal(namespace, job_set("probe", 1), dryRun="All")

    wait_for(is_served)
    # No controller for JobSets runs here, so the test plays it.
    parent = namespace.create(template, job_set("forgotten", 1), job_set("train", 1))
    reference = {key: parent[key] for key in ("apiVersion", "kind")} | {
        "name": "train",
        "uid": parent["metadata"]["uid"],
    }
    namespace.create(job(its_pod) | {"metadata": {"name": "train-r0", "ownerReferences": [reference]}})
    namespace.create(deployment(legacy_pod("idle"), 0), job(legacy_pod("later"), suspend=True))
    namespace.wait_running(wait_for(lambda: namespace.items("pods"), "the Job's pod")[0])

    fresh = {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "not-yet"}}
    with_account = claim_pod("new", serviceAccountName="robot", volumes=[{"name": "v", "configMap": {"name": "own"}}])
    whole_app = [fresh, core("ServiceAccount", "robot"), core("ConfigMap", "own"), *with_account]
    where = ["-n", namespace.name]
    cases = {
        **{
            word: ([*where, f"{word}/train"], "running", "gpu-") for word in ("js", "JobSet", "jobsets.jobset.x-k8s.io")
        },
        "two words": ([*where, "jobs.batch", "train-r0"], "running", "gpu-"),
        "forgotten": ([*where, "js/forgotten"], "unknown", "lacks 1 pod"),
        "idle": ([*where, "deployments.v1.apps/idle"], "not-gpu", "scaled to 0"),
        "later": ([*where, "job/later"], "not-gpu", "suspended"),
        "roles that fit": (file("two", job_set("two", 1, 1)), "fits", "has room"),
        "roles that add up": (file("three", job_set("three", 1, 2)), "replicas", "1 of its 2"),
        "whole app": ([*as_file(cluster, "app", namespace, whole_app), "-n", "not-yet"], "fits", "has room"),
        "no namespace": ([*file("lost", its_pod), "-n", "not-yet"], "rejected", '"not-yet" not found'),
    }
    found = explain_all(cluster, {name: case[0] for name, case in cases.items()})
    assert_named(found, {name: case[1:] for name, case in cases.items()})
    for words, hint in ("deplo/idle", "Did you mean deploy?"), ("deploy/idel", "Did you mean idle?"):
        done = cluster.run(sys.executable, "-m", "dra_gpu", "explain", words, *where, check=False)
        assert (done.returncode, hint in done.stderr) == (2, True), done.stderr
    cluster.api.delete("jobsets", None, namespace.name)
