"""Files in the shapes that NVIDIA's DRA driver and device plugin leave on a node."""

import json

from dra_gpu import DRIVER_NAME


def whole_gpu(uuid):
    return {"gpu": {"info": {"uuid": uuid}}, "mig": None}


def partition(board_uuid, gpu_instance, compute_instance=0, found_as=None):
    """`found_as` is the UUID of a partition that was there already. Otherwise the driver has made it."""
    ids = {"parentMinor": 0, "giId": gpu_instance, "ciId": compute_instance}
    return {"gpu": None, "mig": {"concrete": ids | {"migUUID": found_as or board_uuid, "parentUUID": board_uuid}}}


def claim_status(node_name, *devices, pods=(), config=(), **result_fields):
    results = [{"request": "gpu", "driver": DRIVER_NAME, "pool": node_name, "device": name} for name in devices]
    return {
        "allocation": {"devices": {"results": [each | result_fields for each in results], "config": list(config)}},
        "reservedFor": [{"resource": "pods", "name": "pod", "uid": uid} for uid in pods],
    }


def prepared_claim(uid, status, hardware, config_state=None):
    """`hardware` has a `whole_gpu` or a `partition` for each device's name."""
    devices = []
    for result in status["allocation"]["devices"]["results"]:
        device = {
            "Requests": [result["request"]],
            "PoolName": result["pool"],
            "DeviceName": result["device"],
            "CDIDeviceIDs": [f"k8s.gpu.nvidia.com/claim={uid}-{result['device']}"],
        }
        devices.append({kind: part and part | {"device": device} for kind, part in hardware[result["device"]].items()})
    groups = [{"devices": devices, "configState": config_state or {}}]
    return {"checkpointState": "PrepareCompleted", "status": status, "preparedDevices": groups}


def checkpoint(claims, boot_id):
    older = {uid: {key: claim.get(key) for key in ("status", "preparedDevices")} for uid, claim in claims.items()}
    newer = {"checksum": 1, "preparedClaims": claims, "nodeBootID": boot_id}
    return json.dumps({"checksum": 1, "v1": {"preparedClaims": older}, "v2": newer}).encode()


def spec(kind, minors_by_name, library):
    """`library` is the path of libcuda on the host."""

    def nodes(name, minor):
        return [{"path": f"/dev/{name}", "type": "c", "major": 195, "minor": minor}]

    mount = {"hostPath": str(library), "containerPath": f"/usr/lib64/{library.name}", "options": ["ro", "bind"]}
    return {
        "cdiVersion": "0.5.0",
        "kind": kind,
        "devices": [
            {"name": name, "containerEdits": {"deviceNodes": nodes(f"nvidia{minor}", minor)}}
            for name, minor in minors_by_name.items()
        ],
        "containerEdits": {"env": ["SPEC_BY=nvidia"], "deviceNodes": nodes("nvidiactl", 255), "mounts": [mount]},
    }
