"""A cluster of several real nodes."""

import pytest

from tests.cluster.manifests import claim_pod, legacy_pod, pod
from tests.waiting import wait_for

pytest_plugins = ["tests.cluster.chart"]
pytestmark = pytest.mark.cluster(nodes=2)


def assert_each_node_gives_its_own_gpu(nodes, namespace):
    """Each node has one GPU."""
    for node in nodes:
        node.wait_allocatable(1)
    claimed = namespace.run(claim_pod("claim", nodeSelector={"kubernetes.io/hostname": nodes[1].name}))
    nodes[1].wait_allocatable(0)
    legacy = namespace.run(legacy_pod("legacy"))

    assert [each["spec"]["nodeName"] for each in (legacy, claimed)] == [node.name for node in nodes]
    assert [len(node.ledger_entries()) for node in nodes] == [1, 1]
    seen = {namespace.sh(each, "nvidia-smi -L") for each in (legacy, claimed)}
    assert len(seen) == 2, "the nodes' GPUs must have different UUIDs"


def test_pods_reach_the_api_server_and_each_other_across_nodes(cluster, nodes, namespace):
    script = "hostname >/tmp/name; exec httpd -f -p 8000 -h /tmp"
    created = [namespace.create(pod(f"on-{node.name}", script=script, nodeName=node.name)) for node in nodes]
    first, second = map(namespace.wait_running, created)
    for each in first, second:
        wait_for(lambda each=each: ":8000" in namespace.sh(each, "netstat -ltn"), "it to listen")

    assert namespace.sh(first, f"wget -qO- {second['status']['podIP']}:8000/name") == "on-gpu-node-2"
    assert namespace.sh(second, f"wget -qO- {first['status']['podIP']}:8000/name") == "on-gpu-node"
    assert namespace.exec(second, "sh", "-c", "nc $KUBERNETES_SERVICE_HOST 443 -e true").returncode == 0
    assert cluster.run("kubectl", "exec", "-n", namespace.name, "on-gpu-node-2", "--", "true").returncode == 0


def test_a_driver_process_serves_each_node(nodes, start_driver, namespace):
    for driver in [start_driver("h100:1", on=node, wait=False) for node in nodes]:
        driver.wait_ready()
    assert_each_node_gives_its_own_gpu(nodes, namespace)


@pytest.mark.long
def test_the_chart_serves_each_node(nodes, install_chart, namespace):
    chart = install_chart("h100:1")
    assert_each_node_gives_its_own_gpu(nodes, namespace)
    for node in nodes:
        assert chart.on(node).exec("printenv", "NODE_NAME").stdout.strip() == node.name
        assert chart.on(node).http_get("/readyz")[0] == 200
    assert [namespace.pod("claim")["metadata"]["name"] in chart.on(node).log() for node in nodes] == [False, True]
