apiVersion: v1
kind: Namespace
metadata:
  name: dra-gpu
  labels:
    pod-security.kubernetes.io/enforce: privileged
