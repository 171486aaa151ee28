{{/*
The values in force, as YAML: ours, overlaid with those that NVIDIA's charts spell differently.
`overruled` has the reason for each value that dra-gpu's pod could not run with, by path.
*/}}
{{- define "dra-gpu.values" -}}
{{- $v := deepCopy .Values }}
{{- include "dra-gpu.dropNulls" (list $v "") }}
{{- include "dra-gpu.refuseOtherFiles" $v }}
{{- $defaults := .Files.Get "data/defaults.yaml" | fromYaml }}
{{- include "dra-gpu.fillIn" (list $v $defaults) }}
{{- $_ := set $v "overruled" dict }}

{{- $plugin := default dict $v.kubeletPlugin }}
{{- range list "affinity" "nodeSelector" "podAnnotations" "podSecurityContext" "priorityClassName" "tolerations" "updateStrategy" }}
  {{- if get $plugin . }}{{ $_ := set $v . (get $plugin .) }}{{ end }}
{{- end }}

{{- if eq (toString (dig "gpus" "enabled" true (default dict $v.resources))) "false" }}
  {{- fail "resources.gpus.enabled=false leaves this chart nothing to do: it serves GPUs, not ComputeDomains. Remove that value." }}
{{- end }}
{{- $container := dig "containers" "gpus" dict $plugin }}
{{- $_ = set $v "resources" (pick (default (default dict $v.resources) $container.resources) "requests" "limits") }}
{{- $_ = set $v "securityContext" (default $v.securityContext $container.securityContext) }}
{{- $devicePlugin := default dict $v.devicePlugin }}
{{- $_ = set $v "env" (concat (default list (dig "containers" "main" "env" list $devicePlugin)) (default list $container.env) (default list $v.env)) }}

{{- with dig "metrics" "gpuHttpEndpoint" "" $plugin }}{{ $_ = set $v.metrics "port" (splitList ":" . | last | int) }}{{ end }}
{{- with dig "metrics" "metricsPath" "" $plugin }}{{ $_ = set $v.metrics "path" . }}{{ end }}

{{- $_ = set $v "pluginsDir" (default (printf "%s/plugins" $v.kubeletRootDir) $plugin.kubeletPluginsDirectoryPath | clean) }}
{{- $_ = set $v "registrarDir" (default (printf "%s/plugins_registry" $v.kubeletRootDir) $plugin.kubeletRegistrarDirectoryPath | clean) }}
{{- $_ = set $v "podResourcesDir" (printf "%s/pod-resources" (dir $v.pluginsDir)) }}
{{- /* The host's /var/run is an absolute link, which would lead out of /host-root. */}}
{{- $_ = set $v "nvidiaDriverRoot" (regexReplaceAll "^/var/run/" (default "/" $v.nvidiaDriverRoot | clean) "/run/") }}

{{- $gates := default dict $v.featureGates }}
{{- if $gates.DynamicMIG }}{{ $_ = set $v.mig "dynamic" true }}{{ end }}
{{- if $gates.PassthroughSupport }}{{ $_ = set $v.vfio "enabled" true }}{{ end }}
{{- if $gates.MPSSupport }}{{ $_ = set $v.mps "enabled" true }}{{ end }}
{{- /* YAML reads a bare `off` as false. */}}
{{- $noPlugin := and (not $v.legacy.mode) (eq (toString $devicePlugin.enabled) "false") }}
{{- if or $noPlugin (eq (toString $v.legacy.mode) "false") }}{{ $_ = set $v.legacy "mode" "off" }}{{ end }}

{{- range list "retryPods" "deleteWaitingPods" }}
  {{- if not (kindIs "bool" (get $v .)) }}{{ $_ = set $v . $v.admissionPolicies.confineDriver }}{{ end }}
{{- end }}
{{- if not (kindIs "bool" $v.evictOverusingPods) }}
  {{- $_ = set $v "evictOverusingPods" false }}
  {{- range $v.config.map }}
    {{- $config := . }}
    {{- if kindIs "string" . }}{{ $config = fromYaml . }}{{ end }}
    {{- if and (kindIs "map" $config) (kindIs "slice" $config.gpus) }}
      {{- range $config.gpus }}
        {{- if and (kindIs "map" .) (eq (toString .overuse | trim | lower) "evict") }}{{ $_ = set $v "evictOverusingPods" true }}{{ end }}
      {{- end }}
    {{- end }}
  {{- end }}
{{- end }}
{{- if not (or $v.config.name $v.config.map) }}
  {{- if $v.config.default }}{{ $_ = set $v.overruled "config.default" "it names a key of config.map or config.name, and neither is set" }}{{ end }}
  {{- $_ = set $v.config "default" "" }}
{{- end }}
{{- $layouts := $v.migManager.config }}
{{- /* Older Operators name their built-in file so. The generated names take its place. */}}
{{- if and (eq (toString $layouts.name) "default-mig-parted-config") (not $layouts.data) }}
  {{- $_ = set $v.overruled "migManager.config.name" "it names the GPU Operator's built-in layouts, which dra-gpu generates" }}
  {{- $_ = set $layouts "name" "" }}
{{- end }}
{{- if and $layouts.create $layouts.data (not $layouts.name) }}
  {{- $_ = set $layouts "name" (printf "%s-mig-parted" (include "dra-gpu.fullname" .)) }}
{{- end }}
{{- /* Helm reads a number as a float, which prints with an exponent when it is large. */}}
{{- if not (kindIs "string" $v.image.tag) }}{{ $_ = set $v.image "tag" (int64 $v.image.tag | toString) }}{{ end }}

{{- include "dra-gpu.ownImage" (list $v $ $defaults.image.repository) }}
{{- include "dra-gpu.keepPrivileges" $v }}
{{- include "dra-gpu.fitResources" (list $v $v.resources "resources") }}
{{- include "dra-gpu.fitResources" (list $v $v.mps.resources "mps.resources") }}
{{- include "dra-gpu.placeWithoutNfd" $v }}
{{- include "dra-gpu.check" $v }}
{{- toYaml $v }}
{{- end }}

{{/*
Helm removes only the nulls that stand against a default. This removes the others, and each section that held nothing
else. A config is left as written. Takes (list value path).
*/}}
{{- define "dra-gpu.dropNulls" -}}
{{- $parent := first . }}
{{- $path := last . }}
{{- if kindIs "map" $parent }}
  {{- range $key, $value := $parent }}
    {{- if kindIs "invalid" $value }}{{ $_ := unset $parent $key }}
    {{- else if and $value (ne $path ".config.map") (has (kindOf $value) (list "map" "slice")) }}
      {{- include "dra-gpu.dropNulls" (list $value (printf "%s.%s" $path $key)) }}
      {{- if not $value }}{{ $_ := unset $parent $key }}{{ end }}
    {{- end }}
  {{- end }}
{{- else if kindIs "slice" $parent }}
  {{- range $parent }}{{ include "dra-gpu.dropNulls" (list . $path) }}{{ end }}
{{- end }}
{{- end }}

{{/* Sprig's merge would also replace false and "". Takes (list values defaults). */}}
{{- define "dra-gpu.fillIn" -}}
{{- $values := first . }}
{{- range $key, $default := last . }}
  {{- if not (hasKey $values $key) }}{{ $_ := set $values $key $default }}
  {{- else if kindIs "map" $default }}{{ include "dra-gpu.fillIn" (list (get $values $key) $default) }}
  {{- end }}
{{- end }}
{{- end }}

{{- define "dra-gpu.nonZero" -}}
{{- if toString . | trimSuffix "%" | int }}true{{ end }}
{{- end }}

{{/* The container of the installed DaemonSet as YAML, if there is one. */}}
{{- define "dra-gpu.installedDriver" -}}
{{- with lookup "apps/v1" "DaemonSet" (include "dra-gpu.namespace" .) (include "dra-gpu.fullname" .) }}
  {{- first .spec.template.spec.containers | toYaml }}
{{- end }}
{{- end }}

{{/* Not empty if Helm can see the cluster and the object is not there. Takes the arguments of `lookup`. */}}
{{- define "dra-gpu.lacks" -}}
{{- if and (lookup "v1" "Namespace" "" "kube-system") (not (lookup (index . 0) (index . 1) (index . 2) (index . 3))) }}true{{ end }}
{{- end }}

{{/* The variables that NVIDIA's charts make of their values. dra-gpu reads them, and warns of those it has no use for. */}}
{{- define "dra-gpu.nvidiaVariables" -}}
{{- $given := dict
  "CONSUMABLE_SHARES" .consumableShares
  "GDRCOPY_ENABLED" .gdrcopyEnabled
  "GDS_ENABLED" .gdsEnabled
  "MIG_STRATEGY" .migStrategy
  "MOFED_ENABLED" .mofedEnabled
  "NVIDIA_CDI_HOOK_PATH" (default (default dict .cdi).nvidiaHookPath .nvidiaCDIHookPath)
  "NVIDIA_DEV_ROOT" .nvidiaDevRoot
}}
{{- range $name, $value := $given }}
{{- if not (or (kindIs "invalid" $value) (eq (toString $value) "")) }}
{{ $name }}: {{ toString $value | quote }}
{{- end }}
{{- end }}
{{- end }}
