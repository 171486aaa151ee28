# A monitoring pod that sees every GPU of a node, in use or not, and takes none from anybody.
# Kubernetes allows this only in a namespace with the label below. Needs the DRAAdminAccess gate (on from 1.34).
# Not for GPUs with counters, which on-demand MIG and shares bring: see docs/mig.md.
apiVersion: v1
kind: Namespace
metadata:
  name: gpu-admin
  labels:
    resource.kubernetes.io/admin-access: "true"
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: admin-access
  namespace: gpu-admin
spec:
  spec:
    devices:
      requests:
        - name: gpu
          exactly:
            deviceClassName: gpu.nvidia.com
            allocationMode: All
            adminAccess: true
---
apiVersion: v1
kind: Pod
metadata:
  name: admin-access
  namespace: gpu-admin
spec:
  resourceClaims:
    - name: gpu
      resourceClaimTemplateName: admin-access
  containers:
    - name: main
      image: ubuntu:24.04
      command: [sh, -ec, "trap 'exit 0' TERM; nvidia-smi -L; sleep 86400 & wait"]
      resources:
        claims:
          - name: gpu
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
