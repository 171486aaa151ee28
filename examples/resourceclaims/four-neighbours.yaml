# Four GPUs under one PCIe root complex, so that traffic between them stays off the link between CPUs.
# The pod stays Pending on machines that have fewer than four GPUs under any root.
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
        - matchAttribute: resource.kubernetes.io/pcieRoot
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
