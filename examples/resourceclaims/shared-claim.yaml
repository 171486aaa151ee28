# Two pods on one GPU. They name the same claim, so they must be in its namespace, and they land on one node.
# Nothing divides the GPU's memory between them.
apiVersion: resource.k8s.io/v1
kind: ResourceClaim
metadata:
  name: shared-claim
spec:
  devices:
    requests:
      - name: gpu
        exactly:
          deviceClassName: gpu.nvidia.com
---
apiVersion: v1
kind: Pod
metadata:
  name: shared-claim-a
spec:
  resourceClaims:
    - name: gpu
      resourceClaimName: shared-claim
  containers:
    - name: main
      image: ubuntu:24.04
      command: [sh, -ec, "trap 'exit 0' TERM; nvidia-smi -L; sleep 86400 & wait"]
      resources:
        claims:
          - name: gpu
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
---
apiVersion: v1
kind: Pod
metadata:
  name: shared-claim-b
spec:
  resourceClaims:
    - name: gpu
      resourceClaimName: shared-claim
  containers:
    - name: main
      image: ubuntu:24.04
      command: [sh, -ec, "trap 'exit 0' TERM; nvidia-smi -L; sleep 86400 & wait"]
      resources:
        claims:
          - name: gpu
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
