"""Every check by name, in the order in which they run."""

import errno
from collections.abc import Callable, Iterator, Mapping

from dra_gpu.core.errors import DraGpuError
from dra_gpu.doctor import (
    cluster,
    device_classes,
    device_links,
    driver,
    kubelet,
    leftovers,
    limits,
    mps,
    runtime,
    state,
    vfio,
)
from dra_gpu.doctor.facts import NodeFacts
from dra_gpu.doctor.findings import Finding, Outcome, Outcomes, Skipped, failed, no_access, skipped

Check = Callable[[NodeFacts], Outcomes]

CHECKS: Mapping[str, Check] = {
    "kernel-driver": driver.kernel_driver,
    "libraries": driver.libraries,
    "device-nodes": driver.device_nodes,
    "device-links": device_links.links,
    "gpus": driver.gpus,
    "persistence": driver.persistence,
    "leftovers": leftovers.other_tools,
    "hooks": driver.hooks,
    "runtime": runtime.cdi,
    "default-runtime": runtime.default,
    "kubelet": kubelet.sockets,
    "other-plugins": kubelet.other_plugins,
    "cluster": cluster.node,
    "feature-gates": cluster.feature_gates,
    "device-classes": device_classes.classes,
    "config": state.config,
    "models": state.models,
    "mps": mps.daemon,
    "memory-limits": limits.memory_limits,
    "vfio": vfio.passthrough,
    "disks": state.disks,
    "ledger": state.ledger,
    "daemon": kubelet.daemon,
}


def run_checks(facts: NodeFacts, checks: Mapping[str, Check]) -> Iterator[Finding]:
    """At least one finding for each check, even if others fail."""
    for name, check in checks.items():
        outcomes: list[Outcome] = []
        try:
            outcomes.extend(check(facts))
        except Skipped as reason:
            outcomes.append(skipped(str(reason)))
        except OSError as error:
            unread = failed(f"cannot read {error.filename}: {error.strerror}. Check that path and its disk.")
            outcomes.append(no_access(error.filename) if error.errno in (errno.EACCES, errno.EPERM) else unread)
        except DraGpuError as error:
            outcomes.append(failed(str(error)))
        yield from (Finding(name, *outcome) for outcome in outcomes or [skipped("there was nothing to check.")])
