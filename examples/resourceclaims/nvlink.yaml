# Two GPUs that reach each other over NVLink.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: nvlink
spec:
  spec:
    devices:
      requests:
        - name: gpus
          exactly:
            deviceClassName: gpu.nvidia.com
            count: 2
      constraints:
        - matchAttribute: gpu.nvidia.com/nvlinkDomain
---
apiVersion: v1
kind: Pod
metadata:
  name: nvlink
spec:
  resourceClaims:
    - name: gpu
      resourceClaimTemplateName: nvlink
  containers:
    - name: main
      image: ubuntu:24.04
      command: [sh, -ec, "trap 'exit 0' TERM; nvidia-smi -L; sleep 86400 & wait"]
      resources:
        claims:
          - name: gpu
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
