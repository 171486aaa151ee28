# Two MIG partitions of one GPU. Each alternative names a GPU, because the scheduler can refuse the shorter form,
# `matchAttribute: gpu.nvidia.com/parentUUID`, while a GPU is free (see docs/mig.md). List up to eight.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: mig-same-gpu
spec:
  spec:
    devices:
      requests:
        - name: pair
          firstAvailable:
            - name: on-0
              deviceClassName: mig.nvidia.com
              count: 2
              selectors:
                - cel:
                    expression: |
                      device.attributes['gpu.nvidia.com'].profile == '3g.40gb' &&
                      device.attributes['gpu.nvidia.com'].parentIndex == 0
            - name: on-1
              deviceClassName: mig.nvidia.com
              count: 2
              selectors:
                - cel:
                    expression: |
                      device.attributes['gpu.nvidia.com'].profile == '3g.40gb' &&
                      device.attributes['gpu.nvidia.com'].parentIndex == 1
---
apiVersion: v1
kind: Pod
metadata:
  name: mig-same-gpu
spec:
  resourceClaims:
    - name: gpu
      resourceClaimTemplateName: mig-same-gpu
  containers:
    - name: main
      image: ubuntu:24.04
      command: [sh, -ec, "trap 'exit 0' TERM; nvidia-smi -L; sleep 86400 & wait"]
      resources:
        claims:
          - name: gpu
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
