{{- $v := include "dra-gpu.values" . | fromYaml }}
{{- if and $v.migManager.config.create $v.migManager.config.data -}}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ quote $v.migManager.config.name }}
  namespace: {{ include "dra-gpu.namespace" . | quote }}
  labels: {{- include "dra-gpu.labels" . | nindent 4 }}
data: {{- toYaml $v.migManager.config.data | nindent 2 }}
{{- end }}
