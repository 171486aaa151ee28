# Two containers take turns on one GPU, in long slices. The setting is put back when the claim is released.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: time-slicing
spec:
  spec:
    devices:
      requests:
        - name: gpu
          exactly:
            deviceClassName: gpu.nvidia.com
      config:
        - opaque:
            driver: gpu.nvidia.com
            parameters:
              apiVersion: resource.nvidia.com/v1beta1
              kind: GpuConfig
              sharing:
                strategy: TimeSlicing
                timeSlicingConfig:
                  interval: Long  # Default, Short, Medium or Long
---
apiVersion: v1
kind: Pod
metadata:
  name: time-slicing
spec:
  resourceClaims:
    - name: gpu
      resourceClaimTemplateName: time-slicing
  containers:
    - name: first
      image: ubuntu:24.04
      command: [sh, -ec, "trap 'exit 0' TERM; nvidia-smi -L; sleep 86400 & wait"]
      resources:
        claims:
          - name: gpu
    - name: second
      image: ubuntu:24.04
      command: [sh, -ec, "trap 'exit 0' TERM; nvidia-smi -L; sleep 86400 & wait"]
      resources:
        claims:
          - name: gpu
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
