# Exactly 10Gi of one GPU, on Kubernetes 1.36, or 1.35 with the gate DRAConsumableCapacity.
# dra-gpu's configuration must share some GPUs by memory, for example with `gpus: [{shares: memory, enforce: cgroup}]`.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: exactly-ten-gi
spec:
  spec:
    devices:
      requests:
        - name: share
          exactly:
            deviceClassName: shared.gpu.nvidia.com
            capacity:
              requests:
                memory: 10Gi
            # An older cluster drops `capacity` in silence. With this, the pod waits there instead of getting less.
            selectors:
              - cel:
                  expression: device.capacity['gpu.nvidia.com'].memory.compareTo(quantity('10Gi')) >= 0
---
apiVersion: v1
kind: Pod
metadata:
  name: exactly-ten-gi
spec:
  resourceClaims:
    - name: gpu
      resourceClaimTemplateName: exactly-ten-gi
  containers:
    - name: main
      image: ubuntu:24.04
      command: [sh, -ec, "trap 'exit 0' TERM; nvidia-smi -L; sleep 86400 & wait"]
      resources:
        claims:
          - name: gpu
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
