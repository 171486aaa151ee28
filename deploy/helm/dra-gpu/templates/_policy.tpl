{{/*
The start of a policy on dra-gpu's token, with its binding. It ends inside `variables`.
Takes (dict "root" $ "name" suffix "group" group "resources" list), and optionally "podsAsParams" and another "account".
*/}}
{{- define "dra-gpu.driverPolicy" -}}
{{- $name := printf "%s-%s" (include "dra-gpu.fullname" .root) .name -}}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $name }}
  labels: {{- include "dra-gpu.labels" .root | nindent 4 }}
spec:
  policyName: {{ $name }}
  validationActions: [Deny]
  {{- if .podsAsParams }}
  paramRef: {selector: {}, parameterNotFoundAction: Allow}
  {{- end }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $name }}
  labels: {{- include "dra-gpu.labels" .root | nindent 4 }}
spec:
  failurePolicy: Fail
  {{- if .podsAsParams }}
  paramKind: {apiVersion: v1, kind: Pod}
  {{- end }}
  matchConstraints:
    resourceRules:
      - {apiGroups: [{{ quote .group }}], apiVersions: ["*"], operations: [CREATE, UPDATE, DELETE], resources: {{ toJson .resources }}}
  matchConditions:
    - name: is-the-driver
      expression: request.userInfo.username == 'system:serviceaccount:{{ include "dra-gpu.namespace" .root }}:{{ default (include "dra-gpu.serviceAccount" .root) .account }}'
  variables:
    # The API server puts this in every token that is bound to a pod. No node is called "(none)".
    - name: node
      expression: request.userInfo.?extra[?'authentication.kubernetes.io/node-name'][?0].orValue('(none)')
{{- end }}

{{/* A CEL variable: the keys that an update adds, changes or removes in a map. Takes (list name path). */}}
{{- define "dra-gpu.changedKeys" -}}
- name: {{ first . }}
  expression: >-
    [[dyn(object){{ last . }}.orValue({}), dyn(oldObject){{ last . }}.orValue({})]].map(pair,
      pair[0].filter(key, !(key in pair[1]) || pair[0][key] != pair[1][key]) +
      pair[1].filter(key, !(key in pair[0])))[0]
{{- end }}
