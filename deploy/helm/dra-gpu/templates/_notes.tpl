{{/* A line for each value that is set and has no effect, or not the one that it asks for. Takes (list $ values). */}}
{{- define "dra-gpu.ignoredValues" -}}
{{- $root := first . }}
{{- $v := last . }}
{{- $keys := $root.Files.Get "data/keys.yaml" | fromYaml }}
{{- $reasons := dict }}
{{- range $reason, $paths := $keys.reasons }}{{ range $paths }}{{ $_ := set $reasons . $reason }}{{ end }}{{ end }}
{{- $ignored := $v.overruled }}
{{- range $section, $effective := $keys.effective }}
  {{- $given := $root.Values }}
  {{- range splitList "." $section | compact }}{{ $given = default dict (get $given .) }}{{ end }}
  {{- range $key, $value := $given }}
    {{- if and (not (has $key $effective)) (or $value (not (has (kindOf $value) (list "invalid" "map" "slice" "string")))) }}
      {{- /* A key is the user's text, and may hold what a terminal would obey. */}}
      {{- $path := printf "%s.%s" $section (quote $key | trimAll "\"") | trimPrefix "." }}
      {{- $_ := set $ignored $path (coalesce (get $reasons $path) (get $reasons (printf "%s.*" $section)) "this chart has no such value") }}
    {{- end }}
  {{- end }}
{{- end }}
{{- if and $v.runtimeClassName (not (include "dra-gpu.placement" $v | fromYaml).runtimeClassName) }}
  {{- $_ := set $ignored "runtimeClassName" "the cluster has no such RuntimeClass, and dra-gpu needs none" }}
{{- end }}
{{- range $path, $reason := $ignored }}
  {{ $path }}: {{ $reason }}
{{- end }}
{{- end }}

{{/* What keeps the pods from starting, although Kubernetes accepts the objects. Takes (list $ values). */}}
{{- define "dra-gpu.warnings" -}}
{{- $namespace := include "dra-gpu.namespace" (first .) }}
{{- $v := last . }}
{{- with include "dra-gpu.whyNoPods" . }}

WARNING: dra-gpu has no pod, so it serves no GPU yet.
{{ . }}
{{- end }}
{{- if and $v.config.name (include "dra-gpu.lacks" (list "v1" "ConfigMap" $namespace $v.config.name)) }}

WARNING: dra-gpu's pods wait for the ConfigMap {{ $v.config.name }}. Create it in the namespace {{ $namespace }}.
{{- end }}
{{- $layouts := $v.migManager.config }}
{{- if and $layouts.name (not (and $layouts.create $layouts.data)) (include "dra-gpu.lacks" (list "v1" "ConfigMap" $namespace $layouts.name)) }}

WARNING: no MIG layout is applied until the ConfigMap {{ $layouts.name }} exists. Create it in the namespace {{ $namespace }}.
{{- end }}
{{- if and $v.priorityClassName (include "dra-gpu.lacks" (list "scheduling.k8s.io/v1" "PriorityClass" "" $v.priorityClassName)) }}

WARNING: dra-gpu has no pod until the PriorityClass {{ $v.priorityClassName }} exists. Create it, or remove priorityClassName.
{{- end }}
{{- if and (not $v.serviceAccount.create) (include "dra-gpu.lacks" (list "v1" "ServiceAccount" $namespace $v.serviceAccount.name)) }}

WARNING: dra-gpu has no pod until the ServiceAccount {{ $v.serviceAccount.name }} exists. Create it in the namespace {{ $namespace }}.
{{- end }}
{{- end }}
