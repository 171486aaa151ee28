{{- $v := include "dra-gpu.values" . | fromYaml }}
{{- if and $v.runtimeClass.create (not (include "dra-gpu.othersRuntimeClass" (list . $v))) -}}
apiVersion: node.k8s.io/v1
kind: RuntimeClass
metadata:
  name: nvidia
  labels: {{- include "dra-gpu.labels" . | nindent 4 }}
handler: {{ include "dra-gpu.runtimeHandler" (list . $v) | quote }}
{{- end }}
