{{- $v := include "dra-gpu.values" . | fromYaml }}
{{- if $v.mps.enabled -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "dra-gpu.fullname" . }}-mps
  namespace: {{ include "dra-gpu.namespace" . | quote }}
  labels: {{- include "dra-gpu.labels" . | nindent 4 }}
automountServiceAccountToken: false
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ include "dra-gpu.fullname" . }}-mps
  namespace: {{ include "dra-gpu.namespace" . | quote }}
  labels: {{- include "dra-gpu.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "dra-gpu.selector" . | nindent 6 }}
      app.kubernetes.io/component: mps
  # Replacing this pod ends the CUDA work of every MPS client on its node, so an operator picks the moment.
  updateStrategy:
    type: OnDelete
  template:
    metadata:
      labels:
        {{- merge (dict "app.kubernetes.io/component" "mps") (include "dra-gpu.selector" . | fromYaml) (default dict $v.podLabels) | toYaml | nindent 8 }}
      {{- with $v.podAnnotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: {{ include "dra-gpu.fullname" . }}-mps
      automountServiceAccountToken: false
      # The MPS server does not start without it.
      hostPID: true
      {{- include "dra-gpu.placement" $v | trim | nindent 6 }}
      {{- with include "dra-gpu.simulation" (list . $v) }}{{ nindent 6 . }}{{ end }}
      containers:
        - name: mps
          {{- include "dra-gpu.container" (list . $v) | nindent 10 }}
          args:
            - mps
            {{- include "dra-gpu.machineArguments" $v | nindent 12 }}
          env:
            - {name: NVIDIA_VISIBLE_DEVICES, value: void}
            - {name: KUBELET_PLUGINS_DIRECTORY_PATH, value: {{ quote $v.pluginsDir }}}
          resources: {{- toYaml $v.mps.resources | nindent 12 }}
          volumeMounts:
            {{- include "dra-gpu.machineMounts" $v | nindent 12 }}
            # Each daemon's shared memory is a tmpfs in here, which its clients must see too.
            - {name: plugins, mountPath: {{ quote $v.pluginsDir }}, mountPropagation: Bidirectional}
      volumes:
        {{- include "dra-gpu.machineVolumes" $v | nindent 8 }}
        - {name: plugins, hostPath: {path: {{ quote $v.pluginsDir }}, type: Directory}}
{{- end }}
