# Two MIG partitions of one GPU, one for each container. docs/mig.md says when the scheduler refuses this form.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: mig-same-gpu
spec:
  spec:
    devices:
      requests:
        - name: small
          exactly:
            deviceClassName: mig.nvidia.com
            selectors:
              - cel:
                  expression: device.attributes['gpu.nvidia.com'].profile == '1g.10gb'
        - name: large
          exactly:
            deviceClassName: mig.nvidia.com
            selectors:
              - cel:
                  expression: device.attributes['gpu.nvidia.com'].profile == '3g.40gb'
      constraints:
        - matchAttribute: gpu.nvidia.com/parentUUID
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
    - name: small
      image: ubuntu:24.04
      command: [sh, -ec, "trap 'exit 0' TERM; nvidia-smi -L; sleep 86400 & wait"]
      resources:
        claims:
          - {name: gpu, request: small}
    - name: large
      image: ubuntu:24.04
      command: [sh, -ec, "trap 'exit 0' TERM; nvidia-smi -L; sleep 86400 & wait"]
      resources:
        claims:
          - {name: gpu, request: large}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
