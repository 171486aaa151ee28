# The sections that NVIDIA's charts have too, and so may hold any key, each with the keys that have an effect.
effective:
  "": [
    image, imagePullSecrets, nvidiaDriverRoot, kubeletRootDir, devicePluginDir, cdiRoot, runtimeSocket, legacy, mig, mps,
    config, retryPods, deleteWaitingPods, evictFromFailedGpus, admissionPolicies, nvidiaDeviceClasses, resourceApiVersion,
    metrics, logVerbosity, probes, simulation, nodeSelector, affinity, keepNfdLabels, tolerations, hostPID,
    priorityClassName, runtimeClassName, resources, updateStrategy, env, podAnnotations, podLabels, podSecurityContext,
    securityContext, serviceAccount, nameOverride, fullnameOverride, namespaceOverride, global, kubeletPlugin, featureGates,
    consumableShares, nvidiaCDIHookPath, nvidiaDevRoot, migStrategy, gdrcopyEnabled, gdsEnabled, mofedEnabled, devicePlugin,
    gfd, cdi, evictOverusingPods, migManager,
    runtimeClass, containerd, makeRoom, vfio,
  ]
  cdi: [nvidiaHookPath]
  config: [map, name, default, fallbackStrategies]
  devicePlugin: [enabled, containers]
  devicePlugin.containers: [main]
  devicePlugin.containers.main: [env]
  featureGates: [DynamicMIG, MPSSupport, ConsumableShares, PassthroughSupport, DeviceMetadata]
  gfd: []
  image: [repository, tag, digest, pullPolicy]
  kubeletPlugin: [
    nodeSelector, affinity, tolerations, priorityClassName, updateStrategy, podAnnotations, podSecurityContext,
    kubeletPluginsDirectoryPath, kubeletRegistrarDirectoryPath, metrics, containers,
  ]
  kubeletPlugin.containers: [gpus]
  kubeletPlugin.containers.gpus: [env, securityContext, resources]
  kubeletPlugin.metrics: [gpuHttpEndpoint, metricsPath]
  mig: [dynamic]
  migManager: [enabled, config]
  mps: [enabled, keepPodSpec, resources]
  resources: [requests, limits, gpus]
  resources.gpus: [enabled]
  serviceAccount: [create, name, annotations]

# Why a key has none. `section.*` stands for the rest of a section.
reasons:
  ComputeDomains need NVIDIA's DRA driver, which can run beside this one:
    - resources.computeDomains
    - controller
    - altProcDevices
    - kubeletPlugin.containers.computeDomains
    - kubeletPlugin.metrics.computeDomainHttpEndpoint
  admissionPolicies.checkClaims does this without a webhook: [webhook]
  dra-gpu finds and labels GPU nodes itself: [nfd, gfd.*]
  dra-gpu picks how GPUs reach a container: [compatWithCPUManager, deviceListStrategy, deviceIDStrategy, cdi.*]
  dra-gpu waits for NVML, and says so in its readiness:
    [failOnInitError, deviceDiscoveryStrategy, maskNvidiaDriverParams, kubeletPlugin.containers.init]
  probes and metrics share metrics.port: [kubeletPlugin.containers.gpus.healthcheckPort, kubeletPlugin.metrics.enabled]
  two pods overlap during an upgrade, so they cannot use the host's network: [devicePlugin.enableHostNetwork]
  dra-gpu lays out GPUs in its own pod, and stops no service and reboots no node for that: [migManager.*]
  MPS needs no such setting: [mps.root, mps.enableHostPID, mps.enableHostNetwork]
  there are no gates; dra-gpu asks the cluster and the GPU what they can do: [featureGates.*]
  dra-gpu finds nvidia-cdi-hook itself, or at nvidiaCDIHookPath: [nvidiaCtkPath]
  nvidiaDriverRoot is all that dra-gpu needs: [containerDriverRoot]
  this belongs in a config, under config.map.default: [version, flags, sharing, gpus, config.version, config.flags, config.sharing]
  this is the GPU Operator's name for migStrategy: [mig.strategy]
  the pod's resources are in `resources`: [kubeletPlugin.resources, devicePlugin.resources]
  Helm's --namespace sets the namespace: [namespace]
  only a parent chart nests values like this; move them to the top:
    [dra-gpu, nvidia-device-plugin, nvdp, nvidia-dra-driver-gpu, dra-driver-nvidia-gpu]
