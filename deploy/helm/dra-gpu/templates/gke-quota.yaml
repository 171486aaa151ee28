{{- $v := include "dra-gpu.values" . | fromYaml }}
{{- $gke := contains "-gke" .Capabilities.KubeVersion.Version }}
{{- if and $gke (hasPrefix "system-" (toString $v.priorityClassName)) (ne (include "dra-gpu.namespace" .) "kube-system") -}}
# Outside kube-system, GKE admits critical pods only where a quota covers them.
apiVersion: v1
kind: ResourceQuota
metadata:
  name: {{ include "dra-gpu.fullname" . | quote }}
  namespace: {{ include "dra-gpu.namespace" . | quote }}
  labels: {{- include "dra-gpu.labels" . | nindent 4 }}
spec:
  hard: {pods: 1M}
  scopeSelector:
    matchExpressions:
      - {scopeName: PriorityClass, operator: In, values: [{{ quote $v.priorityClassName }}]}
{{- end }}
