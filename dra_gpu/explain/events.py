"""The warnings that Kubernetes and dra-gpu have recorded about an object."""

from dra_gpu.explain.snapshot import Json, Snapshot


def time_of(event: Json) -> str:
    """In whole seconds, so that it sorts with the times in a pod's status."""
    return str(
        event.get("series", {}).get("lastObservedTime") or event.get("lastTimestamp") or event.get("eventTime") or ""
    )[:19]


def warnings_about(snapshot: Snapshot, *objects: Json) -> list[Json]:
    """The newest first. The scheduler's are left out, because the pod's status has its latest word."""
    uids = [each.get("metadata", {}).get("uid") for each in objects]
    events = [event for uid in uids if uid for event in snapshot.events_by_uid.get(uid, ()) if "message" in event]
    events.sort(key=_order, reverse=True)
    return [event for event in events if event.get("type") == "Warning" and event.get("reason") != "FailedScheduling"]


def _order(event: Json) -> tuple[str, int, str]:
    """Kubelet can fail twice in one second, for different reasons. The later write has the higher resourceVersion."""
    version = str(event.get("metadata", {}).get("resourceVersion") or "")
    return time_of(event), len(version), version
