# 10Gi of one GPU on Kubernetes 1.34, as two shares of at least 5Gi each. Shares of one GPU in one claim add up.
# dra-gpu's configuration must divide some GPUs, for example an L40S with `gpus: [{shares: 8, enforce: cgroup}]`.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: ten-gi
spec:
  spec:
    devices:
      requests:
        - name: shares
          exactly:
            deviceClassName: shared.gpu.nvidia.com
            count: 2
            selectors:
              - cel:
                  expression: device.capacity['gpu.nvidia.com'].memory.compareTo(quantity('5Gi')) >= 0
      constraints:
        - matchAttribute: gpu.nvidia.com/parentUUID
---
apiVersion: v1
kind: Pod
metadata:
  name: ten-gi
spec:
  resourceClaims:
    - name: gpu
      resourceClaimTemplateName: ten-gi
  containers:
    - name: main
      image: ubuntu:24.04
      command: [sh, -ec, "trap 'exit 0' TERM; nvidia-smi -L; sleep 86400 & wait"]
      resources:
        claims:
          - name: gpu
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
