# One B200 if any is free, otherwise two GPUs of any kind. Needs the DRAPrioritizedList gate (on from 1.34).
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: prioritized-list
spec:
  spec:
    devices:
      requests:
        - name: gpu
          firstAvailable:
            - name: one-large
              deviceClassName: gpu.nvidia.com
              selectors:
                - cel:
                    expression: device.attributes['gpu.nvidia.com'].productName.contains('B200')
            - name: two-others
              deviceClassName: gpu.nvidia.com
              count: 2
---
apiVersion: v1
kind: Pod
metadata:
  name: prioritized-list
spec:
  resourceClaims:
    - name: gpu
      resourceClaimTemplateName: prioritized-list
  containers:
    - name: main
      image: ubuntu:24.04
      command: [sh, -ec, "trap 'exit 0' TERM; nvidia-smi -L; sleep 86400 & wait"]
      resources:
        claims:
          - name: gpu
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
