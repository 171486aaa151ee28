# docs/install.md describes each value, and those of NVIDIA's two charts, which are accepted too.

image:
  repository: registry.example/dra-gpu  # a placeholder; a released chart names the image published with it
  tag: ""
  digest: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

nvidiaDriverRoot: /
kubeletRootDir: /var/lib/kubelet
devicePluginDir: /var/lib/kubelet/device-plugins
cdiRoot: /var/run/cdi
runtimeSocket: ""
runtimeClass:
  create: false
  handler: ""
containerd:
  cdi: keep
  restartCommand: ""

legacy:
  mode: ""
mig:
  dynamic: false
vfio:
  enabled: false
migManager:
  enabled: false
  config:
    name: ""
    create: false
    data: {}
    default: ""
mps:
  enabled: auto
  keepPodSpec: true
  resources:
    requests: {cpu: 100m, memory: 64Mi}
config:
  map: {}
  name: ""
  default: ""
  fallbackStrategies: [named, single]

retryPods: auto
deleteWaitingPods: auto
evictFromFailedGpus: false
evictOverusingPods: auto
makeRoom:
  enabled: false
  schedule: "*/5 * * * *"
  maxEvictions: 8
  timeout: 10m
  resources:
    requests: {cpu: 100m, memory: 128Mi}
admissionPolicies:
  confineDriver: true
  checkClaims: true
nvidiaDeviceClasses: auto
resourceApiVersion: ""

metrics:
  port: 8080
  path: /metrics
  gpus: true
  podMonitor:
    enabled: false
    interval: 30s
    labels: {}
  prometheusRule:
    enabled: false
    labels: {}
  dashboard:
    enabled: false
    labels: {grafana_dashboard: "1"}
logVerbosity: 4
probes:
  readinessSeconds: 5
  livenessSeconds: 10

simulation:
  gpus: ""
  path: /var/lib/dra-gpu-simulation

nodeSelector: {}
affinity: {}
keepNfdLabels: false
tolerations:
  - {key: nvidia.com/gpu, operator: Exists}
  - {key: CriticalAddonsOnly, operator: Exists}
hostPID: true
priorityClassName: system-node-critical
runtimeClassName: ""
resources:
  requests: {cpu: 200m, memory: 128Mi}
updateStrategy: {}
env: []
podAnnotations: {}
podLabels: {}
podSecurityContext: {}
securityContext: {}
serviceAccount:
  create: true
  name: ""
  annotations: {}
nameOverride: ""
fullnameOverride: ""
namespaceOverride: ""
