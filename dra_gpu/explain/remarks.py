"""The lines below the table of `status`. Each cause is printed once, after all that it concerns."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from dra_gpu.explain.findings import some
from dra_gpu.explain.gpu_states import WHY_WITHHELD, WITHHELD
from dra_gpu.explain.usage import NodeUsage
from dra_gpu.explain.withdrawals import described

SUBJECTS_SHOWN = 8  # the table and the JSON output name the rest


def problems(nodes: Sequence[NodeUsage]) -> list[str]:
    return _merged(remark for node in nodes for remark in _problems(node))


def warnings(nodes: Sequence[NodeUsage]) -> list[str]:
    return _merged((node.name, warning) for node in nodes for warning in node.warnings)


def _merged(remarks: Iterator[tuple[str, str]]) -> list[str]:
    subjects = defaultdict(list)
    for subject, text in remarks:
        subjects[text].append(subject)
    return [f"{some(names, SUBJECTS_SHOWN)}: {text}" for text, names in subjects.items()]


def _problems(node: NodeUsage) -> Iterator[tuple[str, str]]:
    presence = node.presence
    for problem in node.problems:
        if problem == presence.reason:
            since = f", since {presence.since}" if presence.since else ""
            reported = f" Its last report is from {presence.reported}." if presence.reported and not since else ""
            problem = f"{problem}{since}.{reported} {presence.remedy}".rstrip()
        yield node.name, problem
    gpus = defaultdict(list)
    for gpu in node.gpus:
        causes = [*(fault["message"] for fault in gpu.faults), *map(described, gpu.withdrawals)]
        for text in causes + [WHY_WITHHELD] * (WITHHELD in gpu.states):
            if not any(text in problem for problem in node.problems):
                gpus[text].append(f"{node.name}/{gpu.name}")
    for text, names in gpus.items():
        yield from ((name, text) for name in ([node.name] if len(names) == node.gpu_count > 1 else names))
    for pod in node.waiting:
        name = f"{pod.namespace}/{pod.name}" if pod.name else f"the pod with UID {pod.uid}"
        yield node.name, f"{name} {pod.situation}."
