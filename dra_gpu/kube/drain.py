"""Cordons GPUs, evicts their pods with the caller's own rights, and waits until nobody holds them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from dra_gpu.core.errors import TemporaryError
from dra_gpu.core.kube.objects import Pod
from dra_gpu.core.kube.orders import CORDON
from dra_gpu.explain.occupancy import Occupancy, User, occupancy
from dra_gpu.kube.client import ApiError, Client
from dra_gpu.kube.cordons import ANSWER_SECONDS, cordon, is_obeyed, names, wait_cordoned
from dra_gpu.kube.objects import evict
from dra_gpu.kube.orders import GpuNode, NamedGpu, read_node
from dra_gpu.kube.reader import ClusterReader
from dra_gpu.reconcile import Clock

REASON = "drained"
POLL_SECONDS = 0.5
POLL_PAUSE_FACTOR = 5  # times as long as a read took, because each lists the claims of the whole cluster
RETRY_SECONDS = 5.0  # as kubectl waits for a disruption budget
# The scheduler may have chosen a GPU just before its cordon. That shows in a claim or the ledger within this time.
QUIET_SECONDS = 2.0


@dataclass
class Drain:
    _client: Client
    _node: GpuNode
    _gpus: Sequence[NamedGpu]
    _force: bool
    _say: Callable[[str], None]
    _clock: Clock
    _said: set[str] = field(default_factory=set)
    _on_node: set[str] = field(default_factory=set)  # the UIDs of its pods at the last look
    _evicted: dict[str, User] = field(default_factory=dict)
    _refused: dict[str, tuple[float, str]] = field(default_factory=dict)  # by pod: when to try again, and why
    _before_eviction: dict[str, set[str]] = field(default_factory=dict)  # `_on_node` then, by controller

    def __post_init__(self) -> None:
        self._reader = ClusterReader(self._client)

    def rehearse(self) -> None:
        """The API server checks rights and disruption budgets, but for each pod alone."""
        found = self._look()
        cordon(self._client, self._node, self._gpus, None, REASON, dry_run=True)
        self._say_of_each("would be cordoned")
        self._require_evictable(found, "a drain would evict nothing")
        for user in found.users:
            refusal = None if user.is_leaving else try_eviction(self._client, user.pod, dry_run=True)
            verb = "would wait for" if refusal or user.is_leaving else "would evict"
            self._say(f"{verb} {user}{f': {refusal}' if refusal else ''}")
        for holder in found.unexplained:
            self._say(f"would wait for {holder}")
        self._mention_admins(found)

    def run(self, seconds: float) -> None:
        deadline = self._clock.monotonic() + seconds
        self._look()  # so that a missing right to read changes nothing
        cordon(self._client, self._node, self._gpus, None, REASON)
        # Until then, an evicted pod's replacement could get the same GPU.
        wait_cordoned(self._client, self._node.name, self._gpus, self._clock, min(seconds, ANSWER_SECONDS))
        self._say_of_each("cordoned")
        empty_since = None
        while True:
            started = self._clock.monotonic()
            if awaited := self._step():
                empty_since = None
            elif empty_since is None:
                empty_since = self._clock.monotonic()
            elif started >= empty_since + QUIET_SECONDS:
                break
            now = self._clock.monotonic()
            if awaited and now >= deadline:
                waits = "".join(f"\n  {each}" for each in awaited)
                raise TemporaryError(f"the time is up. The cordon stays, and the drain was still waiting for:{waits}")
            pause = max(POLL_SECONDS, min(30, POLL_PAUSE_FACTOR * (now - started)))
            self._clock.sleep(min(pause, deadline - now if awaited else QUIET_SECONDS))
        self._say_of_each("drained")

    def _step(self) -> list[str]:
        """Evicts what it can, and returns what the drain waits for."""
        try:
            found = self._look()
            if lifted := [gpu for gpu in self._gpus if not self._node.orders_for(CORDON, gpu)]:
                raise TemporaryError(f"somebody has uncordoned {names(lifted)}, so the drain stops.")
            if late := [gpu for gpu in self._gpus if not is_obeyed(self._node, gpu)]:
                awaited = [f"dra-gpu to confirm that it no longer offers {names(late)}"]
            else:
                awaited = self._evict_all(found)
        except ApiError as error:
            if not error.is_transient:
                raise
            awaited = [f"the API server: {error}"]
        for each in awaited:
            self._say_once(f"waiting for {each}")
        return awaited

    def _look(self) -> Occupancy:
        self._node = node = read_node(self._client, self._node.name)
        pods, claims = self._reader.pods_and_claims(node.name)
        self._on_node = {pod["metadata"]["uid"] for pod in pods}
        return occupancy(node.name, [report for gpu in self._gpus if (report := node.report_of(gpu))], pods, claims)

    def _evict_all(self, found: Occupancy) -> list[str]:
        for uid, user in self._evicted.items():
            if uid not in self._on_node:
                self._say_once(f"{user} evicted")
        self._require_evictable(found, "the cordon stays, but the drain evicts nothing further")
        self._mention_admins(found)
        awaited = []
        for user in found.users:
            uid, now = user.pod.uid, self._clock.monotonic()
            if user.is_leaving or uid in self._evicted:
                self._refused.pop(uid, None)
            elif uid not in self._refused or now >= self._refused[uid][0]:
                self._say_once(f"evicting {user}")
                self._refused.pop(uid, None)
                if refusal := try_eviction(self._client, user.pod):
                    self._refused[uid] = (now + RETRY_SECONDS, refusal)
                else:
                    self._evicted[uid] = user
                    if user.pod.controller:
                        self._before_eviction.setdefault(user.pod.controller.uid, self._on_node)
            awaited.append(f"{user}: {self._refused[uid][1]}" if uid in self._refused else f"{user} to end")
        return [*awaited, *found.unexplained]

    def _require_evictable(self, found: Occupancy, consequence: str) -> None:
        if objections := [text for user in found.users if (text := user.objection(self._force) or self._loop(user))]:
            raise TemporaryError(f"{consequence}:" + "".join(f"\n  {each}" for each in objections))

    def _loop(self, user: User) -> str | None:
        """Evicting a replacement that came back to the GPU would never end."""
        before = self._before_eviction.get(user.pod.controller.uid) if user.pod.controller else None
        if before is None or user.pod.uid in before or user.is_leaving:
            return None
        why = "it names the same claim" if user.named_claims else "its claim may tolerate the cordon's taint"
        return f"{user} has replaced an evicted pod on the same GPU; {why}. Stop its workload, and drain again."

    def _mention_admins(self, found: Occupancy) -> None:
        for claim in found.admins:
            self._say_once(f"ignoring {claim}, which has only admin access; its processes can block a reset")

    def _say_of_each(self, what: str) -> None:
        for gpu in self._gpus:
            self._say(f"{self._node.name}/{gpu.name} {what}")

    def _say_once(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            self._say(text)


def try_eviction(client: Client, pod: Pod, *, dry_run: bool = False) -> str | None:
    """Why the pod cannot be evicted yet."""
    try:
        evict(client, pod, dry_run=dry_run)
    except ApiError as error:
        causes = error.details.get("causes", ())
        if error.status == 429 or any(cause.get("reason") == "NamespaceTerminating" for cause in causes):
            return " ".join([error.message, *(cause.get("message", "") for cause in causes)])
        if error.status in (0, 502, 503, 504):
            return str(error)
        if error.status not in (404, 409):  # it has gone, or another pod has its name
            raise TemporaryError(f"cannot evict pod {pod.namespace}/{pod.name}: {error.message}") from error
    return None
