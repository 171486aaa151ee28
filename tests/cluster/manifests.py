"""Short ways to write the objects that cluster tests create. Claims are written for resource.k8s.io/v1.

Keyword arguments in camelCase go into the object as they are: `pod("a", hostPID=True)`.
"""

from dra_gpu.sim.cluster.images import BUSYBOX

GPU, MIG, SHARE = "gpu.nvidia.com", "mig.nvidia.com", "shared.gpu.nvidia.com"
VFIO = "vfio.gpu.nvidia.com"
IDLE = "trap 'exit 0' TERM; sleep inf & wait"


def alternative(name, device_class=GPU, count=None, where=None, **fields):
    """One entry of `first_available`. `where` is a CEL expression."""
    if count:
        fields["count"] = count
    if where:
        fields["selectors"] = [{"cel": {"expression": where}}]
    return {"name": name, "deviceClassName": device_class, **fields}


def request(name="gpu", device_class=GPU, count=None, where=None, **fields):
    exactly = alternative(name, device_class, count, where, **fields)
    return {"name": exactly.pop("name"), "exactly": exactly}


def first_available(*alternatives, name="gpu"):
    return {"name": name, "firstAvailable": list(alternatives)}


def opaque(parameters, requests=()):
    """One entry of a claim's `config`."""
    return {"requests": list(requests), "opaque": {"driver": GPU, "parameters": parameters}}


def claim(name, *requests, **devices):
    """One whole GPU, unless requests are given. `config` and `constraints` are keyword arguments."""
    spec = {"devices": {"requests": list(requests) or [request()], **devices}}
    return {"apiVersion": "resource.k8s.io/v1", "kind": "ResourceClaim", "metadata": {"name": name}, "spec": spec}


def template(name, *requests, **devices):
    single = claim(name, *requests, **devices)
    return single | {"kind": "ResourceClaimTemplate", "spec": {"spec": single["spec"]}}


def container(name="main", script=IDLE, image=BUSYBOX, claims=(), limits=None, **fields):
    """`claims` holds names, or {"name": ..., "request": ...}."""
    uses = [{"name": use} if isinstance(use, str) else use for use in claims]
    resources = {"claims": uses, "limits": limits or {}}
    return {"name": name, "image": image, "command": ["sh", "-c", script], "resources": resources, **fields}


def pod(name, *containers, claims=(), templates=(), script=IDLE, image=BUSYBOX, limits=None, **spec):
    """Without containers it gets one, which uses all the named claims and templates."""
    sources = [{"name": source, "resourceClaimName": source} for source in claims]
    sources += [{"name": source, "resourceClaimTemplateName": source} for source in templates]
    only = container(script=script, image=image, claims=[*claims, *templates], limits=limits)
    defaults = {
        "automountServiceAccountToken": False,
        "containers": list(containers) or [only],
        "resourceClaims": sources,
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": 1,
    }
    return {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": defaults | spec}


def claim_pod(name, *requests, config=(), constraints=(), **options):
    """A template and a pod that uses it, both of this name."""
    its_template = template(name, *requests, config=list(config), constraints=list(constraints))
    return [its_template, pod(name, templates=[name], **options)]


def legacy_pod(name, count=1, resource="nvidia.com/gpu", **options):
    return pod(name, limits={resource: count}, **options)


def job(of_pod, completions=1, **spec):
    """A Job of the pod's name, which runs all its pods at once."""
    defaults = {"completions": completions, "parallelism": completions, "template": {"spec": of_pod["spec"]}}
    return {"apiVersion": "batch/v1", "kind": "Job", "metadata": of_pod["metadata"], "spec": defaults | spec}


def deployment(of_pod, replicas=1):
    """A Deployment of the pod's name, whose pods have that name as their label `app`."""
    labels = {"app": of_pod["metadata"]["name"]}
    its_template = {"metadata": {"labels": labels}, "spec": of_pod["spec"] | {"restartPolicy": "Always"}}
    spec = {"replicas": replicas, "selector": {"matchLabels": labels}, "template": its_template}
    return {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": of_pod["metadata"], "spec": spec}


def with_host_folder(of_pod, folder, mounted_at="/host"):
    """Mount a folder of the machine's, such as tmp_path, into all of the pod's containers."""
    spec, name = of_pod["spec"], f"host-{len(of_pod['spec'].get('volumes', []))}"
    spec.setdefault("volumes", []).append({"name": name, "hostPath": {"path": str(folder)}})
    for each in spec.get("initContainers", []) + spec["containers"]:
        each.setdefault("volumeMounts", []).append({"name": name, "mountPath": mounted_at})
    return of_pod
