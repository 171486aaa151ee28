{{- $v := include "dra-gpu.values" . | fromYaml }}
{{- range $type, $name := dict "gpu" "gpu.nvidia.com" "mig" "mig.nvidia.com" "share" "shared.gpu.nvidia.com" "vfio" "vfio.gpu.nvidia.com" }}
{{- if or (eq $type "share") (not (include "dra-gpu.leavesClass" (list $ $name))) }}
---
apiVersion: {{ include "dra-gpu.resourceApi" $ }}
kind: DeviceClass
metadata:
  name: {{ $name }}
  labels: {{- include "dra-gpu.labels" $ | nindent 4 }}
spec:
  selectors:
    - cel:
        {{- $test := printf "device.attributes['gpu.nvidia.com'].type == '%s'" $type }}
        {{- if eq $type "share" }}
        {{- $test = printf "(%s || device.attributes['gpu.nvidia.com'].type == 'gpu' && has(device.attributes['gpu.nvidia.com'].consumable))" $test }}
        {{- end }}
        expression: device.driver == 'gpu.nvidia.com' && {{ $test }}
  {{- if and (eq $type "gpu") (eq (toString $v.legacy.mode) "extendedResource") }}
  {{- if ne (include "dra-gpu.resourceApi" $) "resource.k8s.io/v1" }}
    {{- fail "legacy.mode=extendedResource needs Kubernetes 1.34 or later, with the DRAExtendedResource gate. Use legacy.mode=shim." }}
  {{- end }}
  extendedResourceName: nvidia.com/gpu
  {{- end }}
{{- end }}
{{- end }}
