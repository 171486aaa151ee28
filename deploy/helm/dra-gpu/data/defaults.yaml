# The defaults once more, for a key that is null or that `helm upgrade --reuse-values` leaves out: a template cannot read
# values.yaml. For a key that is not here, null means none. Change values.yaml too.
image:
  repository: registry.example/dra-gpu
  tag: ""
  pullPolicy: IfNotPresent
kubeletRootDir: /var/lib/kubelet
devicePluginDir: /var/lib/kubelet/device-plugins
cdiRoot: /var/run/cdi
runtimeClass: {create: false}
containerd: {cdi: keep}
legacy: {mode: ""}
mig: {dynamic: false}
vfio: {enabled: false}
migManager: {enabled: false, config: {}}
mps: {enabled: auto, keepPodSpec: true, resources: {}}
config: {map: {}, fallbackStrategies: [named, single]}
evictFromFailedGpus: false
evictOverusingPods: auto
makeRoom: {enabled: false, schedule: "*/5 * * * *", maxEvictions: 8, timeout: 10m, resources: {}}
admissionPolicies: {confineDriver: true, checkClaims: true}
nvidiaDeviceClasses: auto
metrics:
  port: 8080
  path: /metrics
  gpus: true
  podMonitor: {interval: 30s}
  prometheusRule: {}
  dashboard: {}
logVerbosity: 4
probes: {readinessSeconds: 5, livenessSeconds: 10}
simulation: {gpus: "", path: /var/lib/dra-gpu-simulation}
hostPID: true
serviceAccount: {create: true}
