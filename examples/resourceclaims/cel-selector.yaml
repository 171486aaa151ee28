# A GPU chosen by what it is: compute capability 9.0 (Hopper) or later, with at least 60Gi of memory.
# `kubectl get resourceslices -o yaml` shows the attributes and capacities that you can select on.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: cel-selector
spec:
  spec:
    devices:
      requests:
        - name: gpu
          exactly:
            deviceClassName: gpu.nvidia.com
            selectors:
              - cel:
                  expression: |
                    device.attributes['gpu.nvidia.com'].cudaComputeCapability.compareTo(semver('9.0.0')) >= 0 &&
                    device.capacity['gpu.nvidia.com'].memory.compareTo(quantity('60Gi')) >= 0
---
apiVersion: v1
kind: Pod
metadata:
  name: cel-selector
spec:
  resourceClaims:
    - name: gpu
      resourceClaimTemplateName: cel-selector
  containers:
    - name: main
      image: ubuntu:24.04
      command: [sh, -ec, "trap 'exit 0' TERM; nvidia-smi -L; sleep 86400 & wait"]
      resources:
        claims:
          - name: gpu
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
