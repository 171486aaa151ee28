{{/* The installed MPS DaemonSet as YAML, if there is one. */}}
{{- define "dra-gpu.installedMps" -}}
{{- with lookup "apps/v1" "DaemonSet" (include "dra-gpu.namespace" .) (printf "%s-mps" (include "dra-gpu.fullname" .)) }}
  {{- toYaml . }}
{{- end }}
{{- end }}

{{/* Why the release has an MPS DaemonSet. Empty if it has none. Takes (list $ values). */}}
{{- define "dra-gpu.runsMps" -}}
{{- $root := first . }}
{{- $v := last . }}
{{- $own := dict }}
{{- with $v.config.name }}{{ $own = lookup "v1" "ConfigMap" (include "dra-gpu.namespace" $root) . }}{{ end }}
{{- $users := list }}
{{- range $name, $content := default $v.config.map $own.data }}
  {{- if include "dra-gpu.usesMps" $content }}{{ $users = append $users $name }}{{ end }}
{{- end }}
{{- if eq (toString $v.mps.enabled) "true" }}mps.enabled is true
{{- else if $users }}the config {{ first $users }} uses MPS
{{- else if eq (toString $v.mps.enabled) "auto" }}
  {{- /* Pods that an earlier config admitted may still be its clients. */}}
  {{- if include "dra-gpu.installedMps" $root }}it is installed and may have clients. mps.enabled=false removes it
  {{- else if and $v.config.name (not $own) }}the ConfigMap {{ $v.config.name }}, which Helm cannot see, may use MPS. If it does not, set mps.enabled=false
  {{- end }}
{{- end }}
{{- end }}

{{/* Not empty if this config, as text or as an object, asks for MPS. */}}
{{- define "dra-gpu.usesMps" -}}
{{- $config := . }}
{{- if kindIs "string" . }}{{ $config = fromYaml . }}{{ end }}
{{- if $config.Error }}
  {{- /* dra-gpu may read a file that Helm cannot. */}}
  {{- if contains "mps" . }}true{{ end }}
{{- end }}
{{- if kindIs "map" $config.sharing }}
  {{- if and (kindIs "map" $config.sharing.mps) $config.sharing.mps.resources }}true{{ end }}
{{- end }}
{{- if kindIs "slice" $config.gpus }}
  {{- range $config.gpus }}{{ if and (kindIs "map" .) (contains "mps" (lower (toString .enforce))) }}true{{ end }}{{ end }}
{{- end }}
{{- end }}

{{/*
The installed pod template, if an upgrade should keep it. Helm 4's --wait ends only when every pod has its DaemonSet's
template, and replacing an MPS pod ends its clients' work. A template on which MPS would miss nodes or files is not kept.
*/}}
{{- define "dra-gpu.keptMpsPod" -}}
{{- $v := include "dra-gpu.values" . | fromYaml }}
{{- $installed := include "dra-gpu.installedMps" . | fromYaml }}
{{- if and $v.mps.keepPodSpec (dig "status" "numberReady" 0 $installed) }}
  {{- $needs := list }}
  {{- range list $installed.spec.template.spec (include "dra-gpu.mpsPod" . | fromYaml).spec }}
    {{- $container := first .containers }}
    {{- $json := list .nodeSelector .affinity .tolerations .runtimeClassName $container.args $container.env | toJson }}
    {{- /* Release 0.1.0 had this term, which is no reason to replace a pod. */}}
    {{- $json = replace `{"key":"nvidia.com/gpu.deploy.dra-driver","operator":"NotIn","values":["paused-for-driver-upgrade"]}` "" $json }}
    {{- /* The API server stores no empty field. */}}
    {{- $needs = append $needs (regexReplaceAll `"\w+":(""|\[\])|,` $json "") }}
  {{- end }}
  {{- if eq (first $needs) (last $needs) }}{{ toYaml $installed.spec.template }}{{ end }}
{{- end }}
{{- end }}

{{- define "dra-gpu.mpsPod" -}}
{{- $v := include "dra-gpu.values" . | fromYaml -}}
metadata:
  labels:
    {{- merge (dict "app.kubernetes.io/component" "mps") (include "dra-gpu.selector" . | fromYaml) (default dict $v.podLabels) | toYaml | nindent 4 }}
  {{- with $v.podAnnotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  serviceAccountName: {{ include "dra-gpu.fullname" . }}-mps
  automountServiceAccountToken: false
  # The MPS server does not start without it.
  hostPID: true
  {{- include "dra-gpu.placement" $v | trim | nindent 2 }}
  {{- with include "dra-gpu.simulation" (list . $v) }}{{ nindent 2 . }}{{ end }}
  containers:
    - name: mps
      {{- include "dra-gpu.container" (list . $v) | nindent 6 }}
      args:
        - mps
        {{- include "dra-gpu.machineArguments" $v | nindent 8 }}
      env:
        - {name: NVIDIA_VISIBLE_DEVICES, value: void}
        - {name: KUBELET_PLUGINS_DIRECTORY_PATH, value: {{ quote $v.pluginsDir }}}
      resources: {{- toYaml $v.mps.resources | nindent 8 }}
      volumeMounts:
        {{- include "dra-gpu.machineMounts" $v | nindent 8 }}
        # Each daemon's shared memory is a tmpfs in here, which its clients must see too.
        - {name: plugins, mountPath: {{ quote $v.pluginsDir }}, mountPropagation: Bidirectional}
  volumes:
    {{- include "dra-gpu.machineVolumes" $v | nindent 4 }}
    - {name: plugins, hostPath: {path: {{ quote $v.pluginsDir }}, type: Directory}}
{{- end }}
