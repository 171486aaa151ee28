"""Which of an object's warnings `explain` takes for the newest."""

from itertools import permutations
from types import SimpleNamespace

import pytest

from dra_gpu.explain.events import warnings_about


def warning(message, second, version):
    time = f"2026-01-01T11:00:0{second}Z"
    return {"metadata": {"resourceVersion": version}, "type": "Warning", "message": message, "lastTimestamp": time}


def newest_first(events):
    found = warnings_about(SimpleNamespace(events_by_uid={"uid": events}), {"metadata": {"uid": "uid"}})
    return [event["message"] for event in found]


@pytest.mark.parametrize(
    "events", list(permutations([warning("new", 2, "1000"), warning("old", 2, "999"), warning("sent late", 1, "1001")]))
)
def test_within_one_second_the_last_written_is_the_newest(events):
    assert newest_first(events) == ["new", "old", "sent late"]


def test_a_saved_event_needs_no_resource_version():
    bare = {"type": "Warning", "message": "bare", "lastTimestamp": "2026-01-01T11:00:02Z"}
    assert newest_first([bare, warning("null", 1, None), warning("number", 2, 7)]) == ["number", "bare", "null"]
