{{/* The container runtime's set-up. Each takes (list $ values). */}}

{{/* The RuntimeClass `nvidia` as YAML, if the cluster has one that is not this release's. */}}
{{- define "dra-gpu.othersRuntimeClass" -}}
{{- $release := (first .).Release }}
{{- with lookup "node.k8s.io/v1" "RuntimeClass" "" "nvidia" }}
  {{- $name := dig "metadata" "annotations" "meta.helm.sh/release-name" "" . }}
  {{- $namespace := dig "metadata" "annotations" "meta.helm.sh/release-namespace" "" . }}
  {{- if or (ne $name $release.Name) (ne $namespace $release.Namespace) }}{{ toYaml . }}{{ end }}
{{- end }}
{{- end }}

{{/* The handler of our RuntimeClass. Kubernetes does not let it change, so an installed one stays. */}}
{{- define "dra-gpu.runtimeHandler" -}}
{{- $given := (last .).runtimeClass.handler }}
{{- $installed := (lookup "node.k8s.io/v1" "RuntimeClass" "" "nvidia").handler }}
{{- if and $given $installed (ne (toString $given) (toString $installed)) }}
  {{- fail (printf "runtimeClass.handler is %s, but the installed RuntimeClass has %s, which Kubernetes does not let change. Run `kubectl delete runtimeclass nvidia` first; running pods are not affected." $given $installed) }}
{{- end }}
{{- coalesce $given $installed (include "dra-gpu.usualHandler" .) }}
{{- end }}

{{/* containerd calls its ordinary handler runc. CRI-O's is crun in newer releases, whose nodes list their handlers. */}}
{{- define "dra-gpu.usualHandler" -}}
{{- $handlers := list }}
{{- range (lookup "v1" "Node" "" "").items }}
  {{- $isCrio := dig "status" "nodeInfo" "containerRuntimeVersion" "" . | hasPrefix "cri-o" }}
  {{- $handler := "runc" }}
  {{- range dig "status" "runtimeHandlers" list . }}
    {{- if and $isCrio (eq (toString .name) "crun") }}{{ $handler = "crun" }}{{ end }}
  {{- end }}
  {{- $handlers = append $handlers $handler | uniq }}
{{- end }}
{{- if eq (join "," $handlers) "crun" }}crun{{ else }}runc{{ end }}
{{- end }}

{{- define "dra-gpu.containerdSetUp" -}}
{{- $v := last . }}
{{- if and (not $v.hostPID) (eq $v.containerd.cdi "enable") }}
  {{- fail "containerd.cdi=enable needs hostPID=true, to find containerd's config and its service." }}
{{- end -}}
# It exits with 0 even if it fails, so that the driver starts and says why claims cannot be served.
- name: containerd
  {{- include "dra-gpu.container" . | nindent 2 }}
  args:
    - containerd
    - {{ ternary "enable-cdi" "restore" (eq $v.containerd.cdi "enable") }}
    - --host-root=/host-root
    - --unattended
    {{- if not $v.simulation.gpus }}
    - --only-with-gpus
    {{- end }}
    {{- with $v.runtimeSocket }}
    - {{ printf "--runtime-socket=%s" . | quote }}
    {{- end }}
    {{- with $v.containerd.restartCommand }}
    {{- /* Kubelet would expand $(NAME), and turn $$ into $. */}}
    - {{ printf "--restart-command=%s" . | replace "$" "$$" | quote }}
    {{- end }}
  env:
    - {name: NVIDIA_VISIBLE_DEVICES, value: void}
  resources: {{- toYaml $v.resources | nindent 4 }}
  volumeMounts:
    - {name: tmp, mountPath: /tmp}
    - {name: host-root, mountPath: /host-root, mountPropagation: HostToContainer}
{{- end }}

{{- define "dra-gpu.runtimeNotes" -}}
{{- $v := last . }}
{{- if $v.runtimeClass.create }}
{{- with include "dra-gpu.othersRuntimeClass" . | fromYaml }}

The RuntimeClass nvidia, with the handler {{ .handler }}, is left to its owner. To replace it, remove what creates it,
run `kubectl delete runtimeclass nvidia`, and run `helm upgrade` again.
{{- else }}

Pods with runtimeClassName: nvidia run on the handler {{ include "dra-gpu.runtimeHandler" . }}.
{{- end }}
{{- end }}
{{- if ne $v.containerd.cdi "keep" }}

containerd.cdi={{ $v.containerd.cdi }} restarts containerd on the nodes where it changes the config. To see what it did:

  kubectl --namespace {{ include "dra-gpu.namespace" (first .) }} logs --prefix --container containerd --selector app.kubernetes.io/component=driver
{{- end }}
{{- end }}
