{{- $v := include "dra-gpu.values" . | fromYaml }}
{{- /* Kubelet 1.32 cannot keep two instances of one DRA driver registered. */}}
{{- $overlap := semverCompare ">=1.33.0-0" .Capabilities.KubeVersion.Version }}
{{- $strategy := default dict $v.updateStrategy }}
{{- $folders := dict "cdi" (clean $v.cdiRoot) "device-plugins" (clean $v.devicePluginDir) "plugins" $v.pluginsDir "plugins-registry" $v.registrarDir "pod-resources" $v.podResourcesDir }}
{{- if ne (len $folders) (values $folders | uniq | len) }}
  {{- fail (printf "cdiRoot, devicePluginDir and kubelet's folders must all differ, but they are %s." (values $folders | sortAlpha | join ", ")) }}
{{- end }}

{{- $env := include "dra-gpu.nvidiaVariables" $v | fromYaml }}
{{- with $v.legacy.mode }}{{ $_ := set $env "LEGACY_MODE" . }}{{ end }}
{{- if $v.mig.dynamic }}{{ $_ := set $env "MIG_DEFAULT" "dynamic" }}{{ end }}
{{- if $v.vfio.enabled }}{{ $_ := set $env "VFIO_DEFAULT" "true" }}{{ end }}
{{- if $v.migManager.enabled }}{{ $_ := set $env "MIG_DEFAULT" "label" }}{{ end }}
{{- if $v.migManager.config.name }}{{ $_ := set $env "MIG_PARTED_CONFIG_FILE" "/etc/mig-parted/config.yaml" }}{{ end }}
{{- with $v.migManager.config.default }}{{ $_ := set $env "DEFAULT_MIG_CONFIG" . }}{{ end }}
{{- with $v.runtimeSocket }}{{ $_ := set $env "RUNTIME_SOCKET" . }}{{ end }}
{{- with $v.config.default }}{{ $_ := set $env "DEFAULT_CONFIG" . }}{{ end }}
{{- $_ := merge $env (dict
  "CONFIG_FILE" "/etc/dra-gpu"
  "FALLBACK_STRATEGIES" (join "," $v.config.fallbackStrategies)
  "CDI_ROOT" $folders.cdi
  "KUBELET_PLUGINS_DIRECTORY_PATH" $v.pluginsDir
  "KUBELET_REGISTRAR_DIRECTORY_PATH" $v.registrarDir
  "DEVICE_PLUGIN_DIRECTORY" (get $folders "device-plugins")
  "POD_RESOURCES_SOCKET" (printf "%s/kubelet.sock" $v.podResourcesDir)
  "HTTP_ENDPOINT" (printf ":%d" (int $v.metrics.port))
  "METRICS_PATH" $v.metrics.path
  "GPU_METRICS" (toString $v.metrics.gpus)
  "RETRY_PODS" (toString $v.retryPods)
  "DELETE_WAITING_PODS" (toString $v.deleteWaitingPods)
  "EVICT_FROM_FAILED_GPUS" (toString $v.evictFromFailedGpus)
  "LOG_VERBOSITY" (toString $v.logVerbosity)
) }}
{{- /* The arguments once more, so that `doctor` and `inspect` need none inside the pod. */}}
{{- $_ := set $env "HOST_ROOT" "/host-root" }}
{{- if $v.simulation.gpus }}
{{- $_ := set $env "DRA_GPU_SIMULATE" (clean $v.simulation.path) }}
{{- else }}
{{- $_ := set $env "DRIVER_ROOT_CTR_PATH" (printf "/host-root%s" $v.nvidiaDriverRoot | clean) }}
{{- $_ := set $env "NVIDIA_DRIVER_ROOT" $v.nvidiaDriverRoot }}
{{- end }}
{{- $variables := dict }}
{{- range $name, $value := $env }}{{ $_ := set $variables $name (dict "name" $name "value" $value) }}{{ end }}
{{- range $v.env }}{{ $_ := set $variables .name . }}{{ end }}
{{- $variables = omit $variables "NODE_NAME" "POD_UID" "NVIDIA_VISIBLE_DEVICES" -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ include "dra-gpu.fullname" . | quote }}
  namespace: {{ include "dra-gpu.namespace" . | quote }}
  labels: {{- include "dra-gpu.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "dra-gpu.selector" . | nindent 6 }}
      app.kubernetes.io/component: driver
  updateStrategy:
    {{- if eq (toString $strategy.type) "OnDelete" }}
    type: OnDelete
    {{- else }}
    type: RollingUpdate
    rollingUpdate:
      {{- $ours := ternary (dict "maxSurge" 1 "maxUnavailable" 0) (dict "maxSurge" 0 "maxUnavailable" 1) $overlap }}
      {{- $given := default $ours $strategy.rollingUpdate }}
      {{- if eq (empty (include "dra-gpu.nonZero" $given.maxSurge)) (empty (include "dra-gpu.nonZero" $given.maxUnavailable)) }}
        {{- fail "updateStrategy.rollingUpdate: Kubernetes wants exactly one of maxSurge and maxUnavailable above 0. Remove the value to upgrade without a gap." }}
      {{- end }}
      maxSurge: {{ default 0 $given.maxSurge }}
      maxUnavailable: {{ default 0 $given.maxUnavailable }}
    {{- end }}
  template:
    metadata:
      labels:
        {{- merge (dict "app.kubernetes.io/component" "driver") (include "dra-gpu.selector" . | fromYaml) (default dict $v.podLabels) | toYaml | nindent 8 }}
      {{- with $v.podAnnotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: {{ include "dra-gpu.serviceAccount" . | quote }}
      # dra-gpu serves legacy pods on their way for up to 15 s, and then finishes calls in flight, which get 45 s.
      terminationGracePeriodSeconds: 65
      {{- if $v.hostPID }}
      # The NVIDIA driver lists only the GPU processes that have a PID in the caller's namespace.
      hostPID: true
      {{- end }}
      {{- include "dra-gpu.placement" $v | trim | nindent 6 }}
      {{- with include "dra-gpu.simulation" (list . $v) }}{{ nindent 6 . }}{{ end }}
      {{- if and $v.simulation.gpus $v.vfio.enabled }}
        - name: simulate-iommu
          {{- include "dra-gpu.container" (list . $v) | nindent 10 }}
          args: [sim, iommu, {{ clean $v.simulation.path | quote }}]
          volumeMounts: {{- include "dra-gpu.machineMounts" $v | nindent 12 }}
      {{- end }}
      {{- if not $v.simulation.gpus }}
      {{- /* A driver container, whose root is below /run, has a daemon of its own. */}}
      {{- $daemonRoot := ternary $v.nvidiaDriverRoot "/" (hasPrefix "/run/" $v.nvidiaDriverRoot) }}
      initContainers:
        # NVML reports persistence mode as off unless it finds the daemon's socket at this path.
        # A mount would go stale, because the daemon removes its folder when it stops.
        - name: link-persistenced
          {{- include "dra-gpu.container" (list . $v) | nindent 10 }}
          command: [ln, -sfn, {{ printf "/host-root%s/run/nvidia-persistenced" $daemonRoot | clean | quote }}, /var/run/nvidia-persistenced]
          resources: {{- toYaml $v.resources | nindent 12 }}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            - {name: run, mountPath: /var/run}
      {{- end }}
      {{- if ne $v.containerd.cdi "keep" }}
        {{- include "dra-gpu.containerdSetUp" (list . $v) | nindent 8 }}
      {{- end }}
      containers:
        - name: driver
          {{- include "dra-gpu.container" (list . $v) | nindent 10 }}
          args:
            - run
            {{- include "dra-gpu.machineArguments" $v | nindent 12 }}
          env:
            - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            {{- if $overlap }}
            - {name: POD_UID, valueFrom: {fieldRef: {fieldPath: metadata.uid}}}
            {{- end }}
            # Keeps NVIDIA's container runtime from handing this pod every GPU.
            - {name: NVIDIA_VISIBLE_DEVICES, value: void}
            {{- range $variables }}
            {{- toYaml (list .) | nindent 12 }}
            {{- end }}
          ports:
            - {name: metrics, containerPort: {{ int $v.metrics.port }}}
          startupProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 180
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: {{ int $v.probes.livenessSeconds }}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: {{ int $v.probes.readinessSeconds }}
            timeoutSeconds: 5
          resources: {{- toYaml $v.resources | nindent 12 }}
          volumeMounts:
            {{- include "dra-gpu.machineMounts" $v | nindent 12 }}
            - {name: run, mountPath: /var/run}
            - {name: config, mountPath: /etc/dra-gpu, readOnly: true}
            {{- if $v.migManager.config.name }}
            - {name: mig-parted, mountPath: /etc/mig-parted, readOnly: true}
            {{- end }}
            {{- range $name, $path := $folders }}
            - {name: {{ $name }}, mountPath: {{ quote $path }}{{ if eq $name "plugins" }}, mountPropagation: HostToContainer{{ end }}}
            {{- end }}
      volumes:
        {{- include "dra-gpu.machineVolumes" $v | nindent 8 }}
        - {name: run, emptyDir: {}}
        - {name: config, configMap: {name: {{ default (include "dra-gpu.fullname" .) $v.config.name | quote }}}}
        {{- with $v.migManager.config.name }}
        # Optional, so that a missing ConfigMap costs a layout and not the node's GPUs.
        - {name: mig-parted, configMap: {name: {{ quote . }}, optional: true}}
        {{- end }}
        {{- range $name, $path := $folders }}
        - {name: {{ $name }}, hostPath: {path: {{ quote $path }}, type: {{ ternary "DirectoryOrCreate" "Directory" (eq $name "cdi") }}}}
        {{- end }}
