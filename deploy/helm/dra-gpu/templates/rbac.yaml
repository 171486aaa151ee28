{{- $v := include "dra-gpu.values" . | fromYaml }}
{{- $name := include "dra-gpu.fullname" . }}
{{- $namespace := include "dra-gpu.namespace" . }}
{{- if $v.serviceAccount.create -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "dra-gpu.serviceAccount" . | quote }}
  namespace: {{ quote $namespace }}
  labels: {{- include "dra-gpu.labels" . | nindent 4 }}
  {{- with $v.serviceAccount.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end }}
---
# RBAC cannot say "this node only". Each right to write has an admission policy that does.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ quote $name }}
  labels: {{- include "dra-gpu.labels" . | nindent 4 }}
rules:
  - {apiGroups: [resource.k8s.io], resources: [resourceslices], verbs: [list, watch, create, update, delete]}
  - {apiGroups: [resource.k8s.io], resources: [resourceclaims, deviceclasses], verbs: [get]}
  - {apiGroups: [resource.k8s.io], resources: [devicetaintrules], verbs: [list, watch]}
  - {apiGroups: [""], resources: [nodes], verbs: [get, list, watch, patch]}
  - {apiGroups: [""], resources: [nodes/status], verbs: [patch]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
  - {apiGroups: [""], resources: [pods], verbs: [list, watch{{ if $v.retryPods }}, patch{{ end }}{{ if $v.deleteWaitingPods }}, delete{{ end }}]}
  {{- if $v.deleteWaitingPods }}
  - {apiGroups: [batch], resources: [jobs], verbs: [get]}
  {{- end }}
  {{- if or $v.evictFromFailedGpus $v.evictOverusingPods }}
  - {apiGroups: [""], resources: [pods/eviction], verbs: [create]}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ quote $name }}
  labels: {{- include "dra-gpu.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ quote $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ include "dra-gpu.serviceAccount" . | quote }}, namespace: {{ quote $namespace }}}
{{- if .Capabilities.APIVersions.Has "security.openshift.io/v1" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $name }}-privileged
  namespace: {{ quote $namespace }}
  labels: {{- include "dra-gpu.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "system:openshift:scc:privileged"}
subjects:
  - {kind: ServiceAccount, name: {{ include "dra-gpu.serviceAccount" . | quote }}, namespace: {{ quote $namespace }}}
  {{- if include "dra-gpu.runsMps" (list . $v) }}
  - {kind: ServiceAccount, name: {{ $name }}-mps, namespace: {{ quote $namespace }}}
  {{- end }}
{{- end }}
