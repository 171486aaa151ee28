"""Whether `enforce: cgroup` works. Trying it changes the node, so this repeats what the running dra-gpu has found."""

from dra_gpu.doctor.facts import NodeFacts
from dra_gpu.doctor.findings import Outcomes, failed, ok, skipped
from dra_gpu.doctor.state import require_view


def memory_limits(facts: NodeFacts) -> Outcomes:
    obstacles = facts.report.get("obstacles", ())
    if withholding := [each for each in obstacles if each["kind"] == "no-limit" and each.get("withheld")]:
        for each in withholding:
            yield failed(f"dra-gpu offers no {' or '.join(each['withheld'])}: {each['message']}")
    elif not any(policy.enforce_cgroup for policy in require_view(facts)[1].policies.values()):
        yield ok("the configuration does not have `enforce: cgroup`.")
    elif facts.report:
        yield ok("dra-gpu withholds nothing for lack of memory limits.")
    else:
        yield skipped("only a running dra-gpu tries `enforce: cgroup`, and its report on the Node cannot be read.")
