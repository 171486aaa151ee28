"""The model's API server, with what the rest of the daemon needs: discovery, a Node, slices and evictions."""

import copy

from dra_gpu.core.cdi.runtimes import RuntimeSupport
from dra_gpu.kube.client import ApiError
from tests.unit.model.world import NODE, PODS, World

SLICES = "/apis/resource.k8s.io/v1/resourceslices"


class Cluster(World):
    def __init__(self, folder):
        super().__init__(folder)
        self.node = {
            "metadata": {"uid": "node-uid", "name": NODE, "labels": {}, "annotations": {}},
            "spec": {},
            "status": {"capacity": {}, "allocatable": {}, "nodeInfo": {"kubeletVersion": "v1.34.3"}},
        }
        self.slices, self.evicted = {}, []
        self.writes = []  # each request's method and path, dry runs apart
        self.refusals = {}  # an HTTP status by the end of a path
        self.rules = None  # DeviceTaintRules, once the cluster serves them
        self.classes, self.reads = {}, []
        self.dropped_fields = set()  # of a device, as when their feature gate is off

    def support(self):
        return RuntimeSupport("containerd 2.0")

    def devices(self):
        return {device["name"]: device for each in self.slices.values() for device in each["spec"].get("devices", ())}

    def get(self, path, **query):
        self.reads.append(path)
        if path.endswith(("/devicetaintrules", *self.classes)) and (status := self.refusals.get("reads")):
            raise ApiError(status, "refused")
        if "/deviceclasses/" in path:
            if (spec := self.classes.get(path.rpartition("/")[2])) is None:
                raise ApiError(404, "not found")
            return {"spec": spec}
        answers = {
            "/apis/resource.k8s.io/v1": {"resources": [] if self.rules is None else [{"name": "devicetaintrules"}]},
            "/apis/resource.k8s.io/v1/devicetaintrules": {"items": self.rules},
            "/version": {"gitVersion": "v1.34.3"},
            "/apis/resource.k8s.io": {"versions": [{"version": "v1"}]},
            "/api/v1/nodes": {"items": [self.node]},
            SLICES: {"items": list(self.slices.values())},
        }
        return copy.deepcopy(answers[path]) if path in answers else super().get(path, **query)

    def request(self, method, path, body=None, query=None, content_type=None):
        if path.startswith((PODS, "/apis/authorization")) and not path.endswith("/eviction"):
            return super().request(method, path)
        body = copy.deepcopy(body)
        for device in body.get("spec", {}).get("devices", ()):
            for field in self.dropped_fields:
                device.pop(field, None)
        if query and query.get("dryRun"):
            return body
        self.writes.append((method, path))
        if status := self.refusals.get(path.rpartition("/")[2]):
            raise ApiError(status, "refused")
        if method == "PATCH":
            _merge(self.node, body)
        elif path.endswith("/eviction"):
            self.evicted.append(body["metadata"]["name"])
        elif method == "DELETE":
            del self.slices[path.rpartition("/")[2]]
        else:
            name = body["metadata"]["name"]
            body["metadata"] |= {"uid": name, "resourceVersion": str(len(self.writes))}
            self.slices[name] = body
        return copy.deepcopy(body)


def _merge(target, patch):
    for key, value in patch.items():
        if isinstance(value, dict):
            _merge(target[key], value)
        elif key == "conditions":
            by_type = {each["type"]: each for each in target.get(key, ())}
            target[key] = list((by_type | {new["type"]: by_type.get(new["type"], {}) | new for new in value}).values())
        elif value is None:
            target.pop(key, None)
        else:
            target[key] = value
