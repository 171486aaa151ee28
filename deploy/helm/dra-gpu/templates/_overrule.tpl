{{/* Values that suit NVIDIA's pods, but with which ours would not run. Each changes the values in place, and says why. */}}

{{/* Takes (list values $ defaultRepository). */}}
{{- define "dra-gpu.ownImage" -}}
{{- $v := first . }}
{{- $theirs := regexMatch "/(k8s-device-plugin|k8s-dra-driver(-gpu)?|dra-driver-nvidia-gpu)$" $v.image.repository }}
{{- /* NVIDIA's releases are v0.9 and later, or v25 and later. Ours have no v. */}}
{{- $theirTag := regexMatch "^v(0\\.(9|[12][0-9])|2[5-9]\\.[0-9]+)\\.[0-9]+" $v.image.tag }}
{{- if $theirTag }}
  {{- /* But somebody who already runs a build of dra-gpu with a v numbers their own. */}}
  {{- $installed := include "dra-gpu.installedDriver" (index . 1) | fromYaml }}
  {{- $theirTag = not (hasPrefix (printf "%s:v" $v.image.repository) (default "" $installed.image)) }}
{{- end }}
{{- if and $v.image.tag (or $theirs $theirTag) }}
  {{- $_ := set $v.overruled "image.tag" "it names a release of NVIDIA's, so the chart's version is used. For a build of your own, give image.digest or a tag without the v" }}
  {{- $_ = set $v.image "tag" "" }}
{{- end }}
{{- if $theirs }}
  {{- $_ := set $v.overruled "image.repository" (printf "it names NVIDIA's image, so %s is used" (last .)) }}
  {{- $_ = set $v.image "repository" (last .) }}
  {{- $_ = set $v.image "digest" "" }}
{{- end }}
{{- if $v.image.digest }}{{ $_ := set $v.image "tag" (splitList "@" $v.image.tag | first) }}{{ end }}
{{- end }}

{{- define "dra-gpu.keepPrivileges" -}}
{{- $v := . }}
{{- $needed := dict "privileged" true "allowPrivilegeEscalation" true "runAsUser" 0 "runAsNonRoot" false }}
{{- range $section := list "securityContext" "podSecurityContext" }}
  {{- $context := default dict (get $v $section) }}
  {{- range $key, $value := pick $context "privileged" "allowPrivilegeEscalation" "runAsUser" "runAsNonRoot" }}
    {{- if ne (toString $value) (get $needed $key | toString) }}
      {{- $_ := set $v.overruled (printf "%s.%s" $section $key) "dra-gpu runs privileged and as root, to open and configure GPUs" }}
      {{- $_ = unset $context $key }}
    {{- end }}
  {{- end }}
{{- end }}
{{- /* NVIDIA's charts are often given a container's settings for the pod, and Helm 4 refuses unknown fields. */}}
{{- range $key, $_ := pick (default dict $v.podSecurityContext) "privileged" "allowPrivilegeEscalation" "capabilities" "readOnlyRootFilesystem" }}
  {{- $_ = set $v.overruled (printf "podSecurityContext.%s" $key) "Kubernetes has this setting only for containers" }}
  {{- $_ = unset $v.podSecurityContext $key }}
{{- end }}
{{- end }}

{{/* Limits that were sized for a Go program can be below our needs, and below our default requests. Takes (list values resources path). */}}
{{- define "dra-gpu.fitResources" -}}
{{- $resources := index . 1 }}
{{- $limits := default dict $resources.limits }}
{{- $requests := default dict $resources.requests }}
{{- /* Idle, dra-gpu holds 105 MiB, and `dra-gpu doctor` in its pod needs as much again. */}}
{{- if and (eq (last .) "resources") $limits.memory (lt (include "dra-gpu.quantity" $limits.memory | float64) 268435456.0) }}
  {{- $_ := set (first .).overruled "resources.limits.memory" "dra-gpu needs a limit of 256Mi, so that is used" }}
  {{- $_ = set $limits "memory" "256Mi" }}
{{- end }}
{{- range $name, $limit := $limits }}
  {{- if gt (include "dra-gpu.quantity" (default 0 (get $requests $name)) | float64) (include "dra-gpu.quantity" $limit | float64) }}
    {{- $_ := set (first $).overruled (printf "%s.requests.%s" (last $) $name) (printf "%v is above the limit, so %v is used" (get $requests $name) $limit) }}
    {{- $_ = set $requests $name $limit }}
  {{- end }}
{{- end }}
{{- end }}

{{- define "dra-gpu.quantity" -}}
{{- $unit := regexFind "[mkKMGTPE]i?$" (toString .) }}
{{- $factors := dict "" 1 "m" 0.001 "k" 1e3 "M" 1e6 "G" 1e9 "T" 1e12 "P" 1e15 "E" 1e18 "Ki" 0x1p10 "Mi" 0x1p20 "Gi" 0x1p30 "Ti" 0x1p40 "Pi" 0x1p50 "Ei" 0x1p60 }}
{{- mulf (toString . | trimSuffix $unit | float64) (get $factors $unit) }}
{{- end }}

{{/*
NVIDIA's charts find GPU nodes by labels from Node Feature Discovery, which the device plugin's chart installs and takes
away with it. dra-gpu is idle on a node without GPUs, so it can do without them, also on nodes that do not exist yet.
*/}}
{{- define "dra-gpu.placeWithoutNfd" -}}
{{- $v := . }}
{{- /* Fargate cannot run DaemonSets. */}}
{{- $anyNode := dict "matchExpressions" (list
  (dict "key" "eks.amazonaws.com/compute-type" "operator" "NotIn" "values" (list "fargate"))
) }}
{{- $required := "requiredDuringSchedulingIgnoredDuringExecution" }}
{{- if not $v.affinity }}
  {{- $_ := set $v "affinity" (dict "nodeAffinity" (dict $required (dict "nodeSelectorTerms" (list $anyNode)))) }}
{{- end }}
{{- if not $v.keepNfdLabels }}
  {{- $isNvidia := "^feature\\.node\\.kubernetes\\.io/(pci-(03[0-9a-f]{2}_)?10de\\.present=(true)?|cpu-model\\.vendor_id=NVIDIA)$" }}
  {{- $reason := "the chart installs no Node Feature Discovery, so its labels for NVIDIA hardware are not required. If you run it, set keepNfdLabels=true" }}
  {{- range $key, $value := $v.nodeSelector }}
    {{- if regexMatch $isNvidia (printf "%s=%s" $key $value) }}
      {{- $_ := unset $v.nodeSelector $key }}
      {{- $_ = set $v.overruled "nodeSelector" $reason }}
    {{- end }}
  {{- end }}
  {{- $selector := dig "nodeAffinity" $required dict $v.affinity }}
  {{- $terms := list }}
  {{- range $term := $selector.nodeSelectorTerms }}
    {{- $kept := list }}
    {{- range $term.matchExpressions }}
      {{- if and (has .operator (list "In" "Exists")) (regexMatch $isNvidia (printf "%s=%s" .key (join "," .values))) }}
        {{- $_ := set $v.overruled "affinity" $reason }}
        {{- $kept = concat $kept $anyNode.matchExpressions | uniq }}
      {{- else }}
        {{- $kept = append $kept . }}
      {{- end }}
    {{- end }}
    {{- if $kept }}{{ $_ := set $term "matchExpressions" $kept }}{{ end }}
    {{- $terms = append $terms $term }}
  {{- end }}
  {{- /* The other terms, such as NVIDIA's for nvidia.com/gpu.present, would add nothing. */}}
  {{- if $terms }}{{ $_ := set $selector "nodeSelectorTerms" (ternary (list $anyNode) $terms (and (has $anyNode $terms) (hasKey $v.overruled "affinity"))) }}{{ end }}
{{- end }}
{{- end }}
