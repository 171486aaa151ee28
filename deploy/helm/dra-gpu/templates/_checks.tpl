{{/* What the schema cannot check, or cannot say the fix for. */}}

{{- define "dra-gpu.refuseOtherFiles" -}}
{{- $found := keys (pick . "driver" "toolkit" "operator" "daemonsets" "validator" "dcgmExporter" "sandboxWorkloads" "hostPaths" "gpu-operator") }}
{{- if dig "config" "" (default dict .devicePlugin) }}{{ $found = append $found "devicePlugin.config" }}{{ end }}
{{- if $found }}
  {{- fail (printf "these are values for the GPU Operator's chart (%s). Turn them into values for this one with: dra-gpu convert -f FILE" (sortAlpha $found | join ", ")) }}
{{- end }}
{{- if and .apiVersion .kind }}
  {{- fail (printf "this is a %v, not a values file. Give Helm only the values in it. For a ConfigMap of configs, apply it and set config.name." .kind) }}
{{- end }}
{{- end }}

{{- define "dra-gpu.check" -}}
{{- $v := . }}
{{- range list "retryPods" "deleteWaitingPods" "evictFromFailedGpus" "evictOverusingPods" }}
  {{- if and (get $v .) (not $v.admissionPolicies.confineDriver) }}
    {{- fail (printf "%s needs admissionPolicies.confineDriver=true: without that policy each node's token could act on every pod in the cluster." .) }}
  {{- end }}
{{- end }}
{{- if and $v.makeRoom.enabled (not $v.admissionPolicies.confineDriver) }}
  {{- fail "makeRoom.enabled needs admissionPolicies.confineDriver=true: without its policies the CronJob's token could change every node, pod and claim." }}
{{- end }}
{{- if and $v.config.name $v.config.map }}
  {{- fail "config.name and config.map are both set. Name your own ConfigMap, or give its content, not both." }}
{{- end }}
{{- if and $v.config.default (not $v.config.name) (not (hasKey (default dict $v.config.map) $v.config.default)) }}
  {{- fail (printf "config.default is %q, but config.map has no such key." $v.config.default) }}
{{- end }}
{{- if and $v.migManager.enabled $v.mig.dynamic }}
  {{- fail "migManager.enabled and mig.dynamic are both set. Keep one, and give the other GPUs a rule with `mig: label` or `mig: dynamic`." }}
{{- end }}
{{- with $v.migManager.config.data }}
  {{- if not $v.migManager.config.create }}{{ fail "migManager.config.data needs migManager.config.create=true." }}{{ end }}
  {{- if not (hasKey . "config.yaml") }}{{ fail "migManager.config.data has no key config.yaml. Put the mig-parted file under that key." }}{{ end }}
{{- end }}
{{- if not (or $v.serviceAccount.create $v.serviceAccount.name) }}
  {{- fail "serviceAccount.create=false needs serviceAccount.name." }}
{{- end }}
{{- if gt (int $v.metrics.port) 65535 }}
  {{- fail "kubeletPlugin.metrics.gpuHttpEndpoint needs a port from 1 to 65535." }}
{{- end }}
{{- $gpus := 0 }}
{{- range splitList "," $v.simulation.gpus }}{{ $gpus = add $gpus (splitList ":" . | last | atoi | default 1) }}{{ end }}
{{- if gt $gpus 128 }}
  {{- fail "simulation.gpus: a simulated machine holds at most 128 GPUs. Ask for fewer." }}
{{- end }}
{{- range $v.tolerations }}
  {{- $exists := eq (toString .operator) "Exists" }}
  {{- if ternary .value (not .key) $exists }}
    {{- fail (printf "tolerations: Kubernetes refuses %s. Give a key and a value, or the operator Exists and no value." (toJson .)) }}
  {{- end }}
  {{- if and (hasKey . "tolerationSeconds") (ne (toString .effect) "NoExecute") }}
    {{- fail (printf "tolerations: Kubernetes refuses %s. tolerationSeconds needs the effect NoExecute." (toJson .)) }}
  {{- end }}
{{- end }}
{{- range dig "nodeAffinity" "requiredDuringSchedulingIgnoredDuringExecution" "nodeSelectorTerms" list $v.affinity }}
  {{- range .matchExpressions }}
    {{- if ne (empty .values) (contains "Exist" .operator) }}
      {{- fail (printf "affinity: Kubernetes refuses %s. Exists and DoesNotExist take no values, and the other operators need some." (toJson .)) }}
    {{- end }}
  {{- end }}
{{- end }}
{{- range $v.env }}
  {{- if and .value .valueFrom }}{{ fail (printf "env: %s has both value and valueFrom. Keep one." .name) }}{{ end }}
{{- end }}
{{- end }}

{{/*
Fails where the scheduler cannot serve consumableShares. A number can be served anywhere, as that many devices.
A release that already runs with the value can still be upgraded. Takes (list $ values).
*/}}
{{- define "dra-gpu.checkShares" -}}
{{- $root := first . }}
{{- $v := last . }}
{{- $shares := include "dra-gpu.consumableShares" $v }}
{{- if or (has $shares (list "memory" "unlimited")) (gt (atoi $shares) 128) }}
  {{- $version := $root.Capabilities.KubeVersion.Version }}
  {{- $problem := "" }}
  {{- if semverCompare "<1.35.0-0" $version }}
    {{- $problem = printf "needs Kubernetes 1.35 or later. The scheduler of %s miscounts shared devices, and can crash on them. Upgrade" $version }}
  {{- else if and (semverCompare "<1.36.0-0" $version) (not (default dict $v.featureGates).ConsumableShares) }}
    {{- $problem = "needs the gate DRAConsumableCapacity, which is off by default on Kubernetes 1.35. Turn it on and confirm that with featureGates.ConsumableShares=true" }}
  {{- end }}
  {{- if $problem }}
    {{- $problem = printf "consumableShares=%s %s, or give a number of shares up to 128, such as consumableShares=4." $shares $problem }}
    {{- $env := include "dra-gpu.installedDriver" $root | fromYaml | dig "env" list }}
    {{- if not (has (dict "name" "CONSUMABLE_SHARES" "value" $shares) $env) }}{{ fail $problem }}{{ end }}
    {{- $problem }}
  {{- end }}
{{- end }}
{{- end }}

{{/* Empty if there are none. */}}
{{- define "dra-gpu.consumableShares" -}}
{{- $shares := default "" .consumableShares }}
{{- range .env }}{{ if eq .name "CONSUMABLE_SHARES" }}{{ $shares = default "" .value }}{{ end }}{{ end }}
{{- if ne (toString $shares) "disabled" }}{{ $shares }}{{ end }}
{{- end }}
