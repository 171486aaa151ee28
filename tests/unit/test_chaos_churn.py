"""The chaos test's own bookkeeping, which must not blame dra-gpu for what Kubernetes does."""

from collections import Counter
from random import Random
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from tests.cluster.chaos.churn import LABEL, Churn, ChurnPod


class DyingApiServer:
    """Every pod succeeds at once. Half of the writes are carried out and then get no reply."""

    def __init__(self, folder, random):
        (folder / "static-pods").mkdir()
        self.name, self.cluster = "test", SimpleNamespace(folder=folder)
        self.api = Mock(delete=lambda _, name, __: self.delete(name))
        self.names, self.lost_replies, self._random = set(), set(), random

    def items(self, *_, **__):
        return [
            {"metadata": {"labels": {LABEL: name}}, "spec": {}, "status": {"phase": "Succeeded"}} for name in self.names
        ]

    def create(self, manifest):
        if isinstance(manifest, dict):  # and not the list of templates
            self.names.add(manifest["metadata"]["name"])
            self._reply("create")

    def delete(self, name, **_):
        self.names.discard(name)
        self._reply("delete")

    def _reply(self, verb):
        if self._random.random() < 0.5:
            self.lost_replies.add(verb)
            raise ConnectionResetError


@pytest.mark.parametrize("seed", range(5))
def test_a_run_ends_although_replies_are_lost(seed, tmp_path, monkeypatch):
    monkeypatch.setattr("tests.cluster.chaos.churn.CANCEL_SECONDS", -1)
    server, faults = DyingApiServer(tmp_path, Random(seed)), Mock()
    verifier = Mock(watch=lambda pod, *_, **__: pod, started_at={})
    churn = Churn(server, verifier, Random(seed))

    for step in range(300):
        churn.step(step < 100, faults)
        verifier.started_at.update(dict.fromkeys(churn.pods, -10))

    assert server.lost_replies == {"create", "delete"}
    assert (churn.remaining, server.names, churn.lost) == (0, set(), {})


@pytest.mark.parametrize(
    ("role", "is_lost", "journal", "is_disturbed"),
    [
        ("last-try", True, "started finished started stopped", False),
        ("last-try", True, "started stopped", False),  # its first start was cut short before it could report
        ("last-try", True, "started started stopped", True),
        ("last-try", True, "started stopped started stopped", True),
        ("last-try", True, "started finished started", True),
        ("last-try", False, "started finished started stopped", True),
        ("bare", True, "started finished started stopped", True),
        ("bare", False, "started finished started finished", False),
    ],
)
def test_only_a_failed_job_may_stop_a_run_and_only_once(role, is_lost, journal, is_disturbed):
    churn = Churn(Mock(), Mock(reported=Counter(("pod", word) for word in journal.split())), Random(1))
    churn.pods["pod"] = ChurnPod("gpu", role, "finishes", 0)
    churn.lost = {"pod": 1} if is_lost else {}
    assert churn.disturbed() == (["pod"] if is_disturbed else [])
