{{- $v := include "dra-gpu.values" . | fromYaml }}
{{- if $v.makeRoom.enabled }}
{{- $name := printf "%s-make-room" (include "dra-gpu.fullname" .) }}
{{- $namespace := include "dra-gpu.namespace" . -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ quote $name }}
  namespace: {{ quote $namespace }}
  labels: {{- include "dra-gpu.labels" . | nindent 4 }}
---
# policy-make-room.yaml narrows each right to write.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ quote $name }}
  labels: {{- include "dra-gpu.labels" . | nindent 4 }}
rules:
  - {apiGroups: [resource.k8s.io], resources: [resourceslices, deviceclasses, devicetaintrules, resourceclaimtemplates], verbs: [list]}
  - {apiGroups: [resource.k8s.io], resources: [resourceclaims], verbs: [get, list, patch]}
  # From Kubernetes 1.36, writing an allocation needs the second as well.
  - {apiGroups: [resource.k8s.io], resources: [resourceclaims/status, resourceclaims/binding], verbs: [patch]}
  - {apiGroups: [""], resources: [nodes], verbs: [get, list, patch]}
  - {apiGroups: [""], resources: [pods], verbs: [get, list]}
  - {apiGroups: [""], resources: [pods/status], verbs: [patch]}
  - {apiGroups: [""], resources: [pods/eviction], verbs: [create]}
  - {apiGroups: [""], resources: [persistentvolumeclaims, persistentvolumes], verbs: [get]}
  - {apiGroups: [storage.k8s.io], resources: [storageclasses], verbs: [get]}
  - {apiGroups: [policy], resources: [poddisruptionbudgets], verbs: [list]}
  - {apiGroups: [batch], resources: [jobs], verbs: [list]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ quote $name }}
  labels: {{- include "dra-gpu.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ quote $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ quote $name }}, namespace: {{ quote $namespace }}}
---
apiVersion: batch/v1
kind: CronJob
metadata:
  # A CronJob's name may have 52 characters.
  name: {{ printf "%s-make-room" (include "dra-gpu.fullname" . | trunc 42 | trimSuffix "-") | quote }}
  namespace: {{ quote $namespace }}
  labels: {{- include "dra-gpu.labels" . | nindent 4 }}
spec:
  schedule: {{ quote $v.makeRoom.schedule }}
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      # A second try would start with a new allowance of evictions.
      backoffLimit: 0
      template:
        metadata:
          labels: {{- include "dra-gpu.selector" . | nindent 12 }}
            app.kubernetes.io/component: make-room
        spec:
          serviceAccountName: {{ quote $name }}
          restartPolicy: Never
          enableServiceLinks: false
          nodeSelector: {kubernetes.io/os: linux}
          {{- with $v.tolerations }}
          tolerations: {{- toYaml . | nindent 12 }}
          {{- end }}
          {{- with $v.imagePullSecrets }}
          imagePullSecrets: {{- toYaml . | nindent 12 }}
          {{- end }}
          containers:
            - name: make-room
              {{- include "dra-gpu.image" (list . $v) | nindent 14 }}
              args:
                - make-room
                - --pending
                - --apply
                - --max-evictions={{ int $v.makeRoom.maxEvictions }}
                - --timeout={{ $v.makeRoom.timeout }}
              resources: {{- toYaml $v.makeRoom.resources | nindent 16 }}
              securityContext:
                {{- if not (.Capabilities.APIVersions.Has "security.openshift.io/v1") }}
                runAsUser: 65532
                {{- end }}
                runAsNonRoot: true
                allowPrivilegeEscalation: false
                readOnlyRootFilesystem: true
                capabilities: {drop: [ALL]}
                seccompProfile: {type: RuntimeDefault}
              terminationMessagePolicy: FallbackToLogsOnError
{{- end }}
