"""The RuntimeClass `nvidia`, and CDI turned on in a real containerd 1.7 under running pods."""

import contextlib
import json
import os
import shutil
import sys
import threading

import pytest
import yaml

from dra_gpu.node.containerd.switch import BACKUP, FOLDER
from tests.cluster.chart import CHART, NAMESPACE
from tests.cluster.manifests import claim_pod, legacy_pod, pod
from tests.waiting import wait_for

pytest_plugins = ["tests.cluster.chart"]


class Init:
    """Stands for systemd. `command` asks it to restart containerd, whose config has CDI off, in an import."""

    def __init__(self, cluster):
        self.cluster, self.restarts, self.fails_with_cdi = cluster, 0, False
        self.main, self.file = cluster.folder / "containerd.toml", cluster.folder / "containerd.d/10-cri.toml"
        self._asked, self._done = cluster.folder / "restart", cluster.folder / "restarted"
        self.command = f'echo "$$" > {self._asked}; cat {self._done}'

    @contextlib.contextmanager
    def running(self):
        original = self.main.read_text()
        self.text = "# The CRI.\n" + original.replace("enable_cdi = true\n", "")
        self.file.parent.mkdir()
        self.file.write_text(self.text)
        self.main.write_text(f'imports = ["containerd.d/*.toml"]\n{original}')
        self.cluster.restart("containerd")
        os.mkfifo(self._asked)
        os.mkfifo(self._done)
        (thread := threading.Thread(target=self._serve, daemon=True)).start()
        try:
            yield self
        finally:
            self._asked.write_text("")
            thread.join()
            self.main.write_text(original)
            for fifo in self._asked, self._done:
                fifo.unlink()
            for folder in self.file.parent, self.cluster.path(FOLDER):
                shutil.rmtree(folder, ignore_errors=True)
            self.cluster.restart("containerd")

    def _serve(self):
        while asker := self._asked.read_text():
            assert asker.strip().isdigit(), "the shell did not get the command as it was written"
            self.restarts += 1
            self.cluster.components["containerd"].stop()
            if not (self.fails_with_cdi and "enable_cdi" in self.file.read_text()):
                self.cluster.components["containerd"].start()
            self._done.write_text("")


@pytest.fixture
def init(cluster, empty_namespaces):
    with Init(cluster).running() as init:
        yield init


def containers(namespace, name):
    return [(each["containerID"], each["state"]) for each in namespace.pod(name)["status"]["containerStatuses"]]


def test_cdi_is_turned_on_and_off_again_and_a_bad_restart_is_rolled_back(cluster, init, start_driver, namespace):
    def dra_gpu(*words):
        return cluster.run(sys.executable, "-m", "dra_gpu", "containerd", *words, check=False)

    driver = start_driver("h100:2", wait=False)
    namespace.run(legacy_pod("survivor"))
    before, restart = containers(namespace, "survivor"), f"--restart-command={init.command}"
    assert "dra-gpu containerd enable-cdi" in driver.http_get("/readyz")[1]

    init.fails_with_cdi = True
    result = dra_gpu("enable-cdi", restart, "--timeout=1")
    assert result.returncode == 1 and "does not answer" in result.stderr
    assert (init.file.read_text(), init.restarts) == (init.text, 2)
    wait_for(cluster.containerd_answers, "containerd")

    init.fails_with_cdi = False
    wait_for(lambda: dra_gpu("enable-cdi", restart, "--dry-run").returncode == 0, "the CRI")
    result = dra_gpu("enable-cdi", restart)
    assert result.returncode == 0, result.stderr
    assert init.file.read_text().replace("enable_cdi = true\n", "") == init.text
    assert (cluster.path(FOLDER) / BACKUP).read_text() == init.text
    driver.wait_ready()
    assert len({*namespace.gpus_in(namespace.run(claim_pod("claim"))), *namespace.gpus_in("survivor")}) == 2
    namespace.delete("claim")

    assert dra_gpu("restore").returncode == 0
    assert (init.file.read_text(), init.restarts) == (init.text, 4)
    wait_for(lambda: "has CDI turned off" in driver.http_get("/readyz")[1], "dra-gpu to notice")
    assert namespace.sh("survivor", "echo alive") == "alive" and containers(namespace, "survivor") == before
    namespace.empty()


@pytest.mark.long
def test_the_chart_turns_cdi_on_and_off_again_and_runs_pods_of_the_class(cluster, init, install_chart, namespace):
    namespace.run(pod("survivor"))
    before = containers(namespace, "survivor")
    values = {"containerd": {"cdi": "enable", "restartCommand": init.command}, "runtimeClass": {"create": True}}
    chart = install_chart("h100:2", None, values)
    assert len(namespace.gpus_in(namespace.run(claim_pod("claim", runtimeClassName="nvidia")))) == 1
    namespace.delete("claim")
    chart.roll()
    assert init.restarts == 1

    chart.upgrade({"containerd": {"cdi": "restore"}}, wait=False)
    wait_for(lambda: init.restarts == 2 and not (cluster.path(FOLDER) / "edit.json").exists(), "the way back")
    assert (init.file.read_text(), containers(namespace, "survivor")) == (init.text, before)
    namespace.empty()


def test_pods_run_with_the_charts_class_and_another_owners_class_is_left_alone(cluster, namespace):
    api, theirs = cluster.api, {"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "metadata": {"name": "nvidia"}}

    def install(*flags, **options):
        dry_run = ("--set=runtimeClass.create=true", "--dry-run=server", "-ojson")
        command = ("helm", "upgrade", "--install", "dra-gpu", CHART, f"--namespace={NAMESPACE}", *dry_run)
        return cluster.run(*command, *flags, **options)

    def rendered():
        release = json.loads(install().stdout)
        classes = [each for each in yaml.safe_load_all(release["manifest"]) if each["kind"] == "RuntimeClass"]
        return classes, release["info"]["notes"]

    try:
        api.create(theirs | {"handler": "nvidia"})
        classes, notes = rendered()
        assert not classes and "with the handler nvidia, is left to its owner" in notes
        api.delete("runtimeclasses", "nvidia")

        (ours,), _ = rendered()
        owner = {"meta.helm.sh/release-name": "dra-gpu", "meta.helm.sh/release-namespace": NAMESPACE}
        api.create(ours | {"metadata": ours["metadata"] | {"annotations": owner}})
        assert "kubectl delete runtimeclass" in install("--set=runtimeClass.handler=crun", check=False).stderr

        assert namespace.sh(namespace.run(pod("named", runtimeClassName="nvidia")), "echo runs") == "runs"
    finally:
        api.delete("runtimeclasses", None)
