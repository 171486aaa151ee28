# Four GPUs on one NUMA node, so that traffic between them stays off the link between CPUs.
# For closer neighbours, match resource.kubernetes.io/pcieRoot; on most servers only one or two GPUs share a root.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: four-neighbours
spec:
  spec:
    devices:
      requests:
        - name: gpus
          exactly:
            deviceClassName: gpu.nvidia.com
            count: 4
      constraints:
        - matchAttribute: resource.kubernetes.io/numaNode
---
apiVersion: v1
kind: Pod
metadata:
  name: four-neighbours
spec:
  resourceClaims:
    - name: gpu
      resourceClaimTemplateName: four-neighbours
  containers:
    - name: main
      image: ubuntu:24.04
      command: [sh, -ec, "trap 'exit 0' TERM; nvidia-smi -L; sleep 86400 & wait"]
      resources:
        claims:
          - name: gpu
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
