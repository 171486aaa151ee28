# Written by deploy/render-manifests from the chart's defaults. Change the chart, not this file.
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: "dra-gpu"
  namespace: "dra-gpu"
  labels:
    app.kubernetes.io/name: "dra-gpu"
    app.kubernetes.io/instance: "dra-gpu"
    app.kubernetes.io/version: "0.1.0"
---
# Always present, and no pod carries its checksum: dra-gpu applies a change without a restart.
apiVersion: v1
kind: ConfigMap
metadata:
  name: "dra-gpu"
  namespace: "dra-gpu"
  labels:
    app.kubernetes.io/name: "dra-gpu"
    app.kubernetes.io/instance: "dra-gpu"
    app.kubernetes.io/version: "0.1.0"
data:
  default: |
    version: v1
---
# RBAC cannot say "this node only". Each right to write has an admission policy that does.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: "dra-gpu"
  labels:
    app.kubernetes.io/name: "dra-gpu"
    app.kubernetes.io/instance: "dra-gpu"
    app.kubernetes.io/version: "0.1.0"
rules:
  - {apiGroups: [resource.k8s.io], resources: [resourceslices], verbs: [list, watch, create, update, delete]}
  - {apiGroups: [resource.k8s.io], resources: [resourceclaims, deviceclasses], verbs: [get]}
  - {apiGroups: [resource.k8s.io], resources: [devicetaintrules], verbs: [list, watch]}
  - {apiGroups: [""], resources: [nodes], verbs: [get, list, watch, patch]}
  - {apiGroups: [""], resources: [nodes/status], verbs: [patch]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
  - {apiGroups: [""], resources: [pods], verbs: [list, watch, patch, delete]}
  - {apiGroups: [batch], resources: [jobs], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: "dra-gpu"
  labels:
    app.kubernetes.io/name: "dra-gpu"
    app.kubernetes.io/instance: "dra-gpu"
    app.kubernetes.io/version: "0.1.0"
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "dra-gpu"}
subjects:
  - {kind: ServiceAccount, name: "dra-gpu", namespace: "dra-gpu"}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: "dra-gpu"
  namespace: "dra-gpu"
  labels:
    app.kubernetes.io/name: "dra-gpu"
    app.kubernetes.io/instance: "dra-gpu"
    app.kubernetes.io/version: "0.1.0"
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: "dra-gpu"
      app.kubernetes.io/instance: "dra-gpu"
      app.kubernetes.io/component: driver
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      maxSurge: 1
      maxUnavailable: 0
  template:
    metadata:
      labels:
        app.kubernetes.io/component: driver
        app.kubernetes.io/instance: dra-gpu
        app.kubernetes.io/name: dra-gpu
    spec:
      serviceAccountName: "dra-gpu"
      # dra-gpu serves legacy pods on their way for up to 15 s, and then finishes calls in flight, which get 45 s.
      terminationGracePeriodSeconds: 65
      # The NVIDIA driver lists only the GPU processes that have a PID in the caller's namespace.
      hostPID: true
      priorityClassName: "system-node-critical"
      nodeSelector:
        kubernetes.io/os: linux
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
            - matchExpressions:
              - key: eks.amazonaws.com/compute-type
                operator: NotIn
                values:
                - fargate
      tolerations:
        - key: nvidia.com/gpu
          operator: Exists
        - key: CriticalAddonsOnly
          operator: Exists
      enableServiceLinks: false
      initContainers:
        # NVML reports persistence mode as off unless it finds the daemon's socket at this path.
        # A mount would go stale, because the daemon removes its folder when it stops.
        - name: link-persistenced
          image: "registry.example/dra-gpu:0.1.0"
          imagePullPolicy: IfNotPresent
          securityContext:
            privileged: true
            readOnlyRootFilesystem: true
            runAsUser: 0
          # The usual path would leave a file in the host's /dev.
          terminationMessagePath: /tmp/termination-log
          terminationMessagePolicy: FallbackToLogsOnError
          command: [ln, -sfn, "/host-root/run/nvidia-persistenced", /var/run/nvidia-persistenced]
          resources:
            requests:
              cpu: 200m
              memory: 128Mi
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            - {name: run, mountPath: /var/run}
      containers:
        - name: driver
          image: "registry.example/dra-gpu:0.1.0"
          imagePullPolicy: IfNotPresent
          securityContext:
            privileged: true
            readOnlyRootFilesystem: true
            runAsUser: 0
          # The usual path would leave a file in the host's /dev.
          terminationMessagePath: /tmp/termination-log
          terminationMessagePolicy: FallbackToLogsOnError
          args:
            - run
            - --host-root=/host-root
            - "--driver-root=/host-root"
            - "--host-driver-root=/"
          env:
            - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - {name: POD_UID, valueFrom: {fieldRef: {fieldPath: metadata.uid}}}
            # Keeps NVIDIA's container runtime from handing this pod every GPU.
            - {name: NVIDIA_VISIBLE_DEVICES, value: void}
            - name: CDI_ROOT
              value: /var/run/cdi
            - name: CONFIG_FILE
              value: /etc/dra-gpu
            - name: DELETE_WAITING_PODS
              value: "true"
            - name: DEVICE_PLUGIN_DIRECTORY
              value: /var/lib/kubelet/device-plugins
            - name: DRIVER_ROOT_CTR_PATH
              value: /host-root
            - name: EVICT_FROM_FAILED_GPUS
              value: "false"
            - name: FALLBACK_STRATEGIES
              value: named,single
            - name: GPU_METRICS
              value: "true"
            - name: HOST_ROOT
              value: /host-root
            - name: HTTP_ENDPOINT
              value: :8080
            - name: KUBELET_PLUGINS_DIRECTORY_PATH
              value: /var/lib/kubelet/plugins
            - name: KUBELET_REGISTRAR_DIRECTORY_PATH
              value: /var/lib/kubelet/plugins_registry
            - name: LOG_VERBOSITY
              value: "4"
            - name: METRICS_PATH
              value: /metrics
            - name: NVIDIA_DRIVER_ROOT
              value: /
            - name: POD_RESOURCES_SOCKET
              value: /var/lib/kubelet/pod-resources/kubelet.sock
            - name: RETRY_PODS
              value: "true"
          ports:
            - {name: metrics, containerPort: 8080}
          startupProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 180
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 5
            timeoutSeconds: 5
          resources:
            requests:
              cpu: 200m
              memory: 128Mi
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            - {name: host-root, mountPath: /host-root, readOnly: true, mountPropagation: HostToContainer}
            # A container's own /dev lacks the nodes that appear after it starts.
            - {name: dev, mountPath: /dev}
            - {name: run, mountPath: /var/run}
            - {name: config, mountPath: /etc/dra-gpu, readOnly: true}
            - {name: cdi, mountPath: "/var/run/cdi"}
            - {name: device-plugins, mountPath: "/var/lib/kubelet/device-plugins"}
            - {name: plugins, mountPath: "/var/lib/kubelet/plugins", mountPropagation: HostToContainer}
            - {name: plugins-registry, mountPath: "/var/lib/kubelet/plugins_registry"}
            - {name: pod-resources, mountPath: "/var/lib/kubelet/pod-resources"}
      volumes:
        - {name: tmp, emptyDir: {}}
        - {name: host-root, hostPath: {path: /, type: Directory}}
        - {name: dev, hostPath: {path: /dev, type: Directory}}
        - {name: run, emptyDir: {}}
        - {name: config, configMap: {name: "dra-gpu"}}
        - {name: cdi, hostPath: {path: "/var/run/cdi", type: DirectoryOrCreate}}
        - {name: device-plugins, hostPath: {path: "/var/lib/kubelet/device-plugins", type: Directory}}
        - {name: plugins, hostPath: {path: "/var/lib/kubelet/plugins", type: Directory}}
        - {name: plugins-registry, hostPath: {path: "/var/lib/kubelet/plugins_registry", type: Directory}}
        - {name: pod-resources, hostPath: {path: "/var/lib/kubelet/pod-resources", type: Directory}}
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: gpu.nvidia.com
  labels:
    app.kubernetes.io/name: "dra-gpu"
    app.kubernetes.io/instance: "dra-gpu"
    app.kubernetes.io/version: "0.1.0"
spec:
  selectors:
    - cel:
        expression: device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == 'gpu'
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: mig.nvidia.com
  labels:
    app.kubernetes.io/name: "dra-gpu"
    app.kubernetes.io/instance: "dra-gpu"
    app.kubernetes.io/version: "0.1.0"
spec:
  selectors:
    - cel:
        expression: device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == 'mig'
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: shared.gpu.nvidia.com
  labels:
    app.kubernetes.io/name: "dra-gpu"
    app.kubernetes.io/instance: "dra-gpu"
    app.kubernetes.io/version: "0.1.0"
spec:
  selectors:
    - cel:
        expression: device.driver == 'gpu.nvidia.com' && (device.attributes['gpu.nvidia.com'].type == 'share' || device.attributes['gpu.nvidia.com'].type == 'gpu' && has(device.attributes['gpu.nvidia.com'].consumable))
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: vfio.gpu.nvidia.com
  labels:
    app.kubernetes.io/name: "dra-gpu"
    app.kubernetes.io/instance: "dra-gpu"
    app.kubernetes.io/version: "0.1.0"
spec:
  selectors:
    - cel:
        expression: device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == 'vfio'
---
# Catches at `kubectl apply` the mistakes that would otherwise leave a pod in ContainerCreating.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: dra-gpu-claims
  labels:
    app.kubernetes.io/name: "dra-gpu"
    app.kubernetes.io/instance: "dra-gpu"
    app.kubernetes.io/version: "0.1.0"
spec:
  # This policy may fail open, because dra-gpu checks everything again.
  failurePolicy: Ignore
  matchConstraints:
    resourceRules:
      - {apiGroups: [resource.k8s.io], apiVersions: ["*"], operations: [CREATE], resources: [resourceclaims, resourceclaimtemplates]}
      - {apiGroups: [resource.k8s.io], apiVersions: ["*"], operations: [CREATE, UPDATE], resources: [deviceclasses]}
  variables:
    - name: spec
      expression: dyn(object).spec
    - name: configs
      expression: >-
        variables.spec.?spec.?devices.?config.or(variables.spec.?devices.?config).or(variables.spec.?config).orValue([])
          .filter(c, c.?opaque.?driver.orValue('') == 'gpu.nvidia.com').map(c, c.opaque.parameters)
    - name: sharing
      expression: variables.configs.filter(c, has(c.sharing) && type(c.sharing) == map).map(c, c.sharing)
    - name: slicing
      expression: variables.sharing.filter(s, has(s.timeSlicingConfig) && type(s.timeSlicingConfig) == map).map(s, s.timeSlicingConfig)
    - name: mps
      expression: variables.sharing.filter(s, has(s.mpsConfig) && type(s.mpsConfig) == map).map(s, s.mpsConfig)
  validations:
    - expression: variables.configs.all(c, c.?apiVersion.orValue('') == 'resource.nvidia.com/v1beta1')
      message: opaque.parameters.apiVersion must be resource.nvidia.com/v1beta1
    - expression: variables.configs.all(c, c.?kind.orValue('') in ['GpuConfig', 'MigDeviceConfig', 'VfioDeviceConfig'])
      message: opaque.parameters.kind must be GpuConfig or MigDeviceConfig, or VfioDeviceConfig for a virtual machine
    - expression: >-
        variables.configs.all(c, c.all(key, key in ['apiVersion', 'kind', c.kind == 'VfioDeviceConfig' ? 'iommu' : 'sharing']))
      message: opaque.parameters has an unknown field; its fields are apiVersion, kind and sharing, or iommu in a VfioDeviceConfig
    - expression: >-
        variables.configs.all(c, !has(c.iommu) || c.iommu == null || type(c.iommu) == map && c.iommu.all(key,
          key == 'backendPolicy' && (c.iommu[key] == null || c.iommu[key] in ['', 'LegacyOnly', 'PreferIommuFD']) ||
          key == 'enableAPIDevice' && (c.iommu[key] == null || type(c.iommu[key]) == bool)))
      message: opaque.parameters.iommu has two fields, backendPolicy (LegacyOnly or PreferIommuFD) and enableAPIDevice (true or false)
    - expression: variables.configs.all(c, !has(c.sharing) || c.sharing == null || type(c.sharing) == map)
      message: "opaque.parameters.sharing must be an object, such as {strategy: MPS}"
    - expression: variables.sharing.all(s, s.all(key, key in ['strategy', 'timeSlicingConfig', 'mpsConfig']))
      message: opaque.parameters.sharing has an unknown field; its fields are strategy, timeSlicingConfig and mpsConfig
    - expression: variables.sharing.all(s, s.?strategy.orValue('') in ['TimeSlicing', 'MPS'])
      message: opaque.parameters.sharing.strategy must be TimeSlicing or MPS
    - expression: >-
        variables.sharing.all(s, !((s.strategy == 'MPS' && type(s.?timeSlicingConfig.orValue(0)) == map) ||
          (s.strategy == 'TimeSlicing' && type(s.?mpsConfig.orValue(0)) == map)))
      message: in opaque.parameters.sharing, timeSlicingConfig goes with the strategy TimeSlicing, and mpsConfig with MPS
    - expression: >-
        variables.slicing.all(t, t.all(key, key == 'interval' && (t[key] == null || t[key] in ['Default', 'Short', 'Medium', 'Long'])))
      message: opaque.parameters.sharing.timeSlicingConfig has one field, interval, which must be Default, Short, Medium or Long
    - expression: >-
        variables.mps.all(m, m.all(key, key in
          ['defaultActiveThreadPercentage', 'defaultPinnedDeviceMemoryLimit', 'defaultPerDevicePinnedMemoryLimit', 'multiUser']))
      message: >-
        opaque.parameters.sharing.mpsConfig has an unknown field; its fields are defaultActiveThreadPercentage,
        defaultPinnedDeviceMemoryLimit, defaultPerDevicePinnedMemoryLimit and multiUser
    - expression: >-
        variables.mps.all(m, !has(m.defaultActiveThreadPercentage) || m.defaultActiveThreadPercentage == null ||
          [m.defaultActiveThreadPercentage].all(n, type(n) == int && n >= 0 && n <= 100))
      message: opaque.parameters.sharing.mpsConfig.defaultActiveThreadPercentage must be a whole number from 0 to 100, without quotes
    - expression: >-
        variables.mps.all(m, !has(m.defaultPinnedDeviceMemoryLimit) || m.defaultPinnedDeviceMemoryLimit == null ||
          [string(m.defaultPinnedDeviceMemoryLimit)].all(limit, isQuantity(limit) && !quantity(limit).isLessThan(quantity('1Mi'))))
      message: opaque.parameters.sharing.mpsConfig.defaultPinnedDeviceMemoryLimit must be a quantity of at least 1Mi, such as 10Gi
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: dra-gpu-slices
  labels:
    app.kubernetes.io/name: "dra-gpu"
    app.kubernetes.io/instance: "dra-gpu"
    app.kubernetes.io/version: "0.1.0"
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: ["resource.k8s.io"], apiVersions: ["*"], operations: [CREATE, UPDATE, DELETE], resources: ["resourceslices"]}
  matchConditions:
    - name: is-the-driver
      expression: request.userInfo.username == 'system:serviceaccount:dra-gpu:dra-gpu'
  variables:
    # The API server puts this in every token that is bound to a pod. No node is called "(none)".
    - name: node
      expression: request.userInfo.?extra[?'authentication.kubernetes.io/node-name'][?0].orValue('(none)')
    - name: spec
      expression: "dyn(request.operation == 'CREATE' ? object : oldObject).spec"
  validations:
    # These fields cannot change, so checking the old object covers an update too.
    - expression: variables.spec.?nodeName.orValue('') == variables.node
      messageExpression: "'this token may write only the slices of node ' + variables.node"
      reason: Forbidden
    - expression: variables.spec.driver == 'gpu.nvidia.com'
      message: this token may write only the slices of gpu.nvidia.com
      reason: Forbidden
    # A slice in another node's pool would make that pool invalid.
    - expression: request.operation != 'CREATE' || request.dryRun || variables.spec.pool.name == variables.node
      messageExpression: "'this token may add slices only to the pool ' + variables.node"
      reason: Forbidden
    # Taking the name of another node's slice would keep that node from publishing. Very long names are hashed.
    - expression: >-
        request.operation != 'CREATE' || size(variables.node) > 232
        || !object.metadata.name.matches('^[0-9a-f]{5}-gpu[.]nvidia[.]com-')
        || object.metadata.name.substring(21) == variables.node
      message: this token may not take the name of another node's slice
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: dra-gpu-nodes
  labels:
    app.kubernetes.io/name: "dra-gpu"
    app.kubernetes.io/instance: "dra-gpu"
    app.kubernetes.io/version: "0.1.0"
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: ["*"], operations: [CREATE, UPDATE, DELETE], resources: ["nodes","nodes/status"]}
  matchConditions:
    - name: is-the-driver
      expression: request.userInfo.username == 'system:serviceaccount:dra-gpu:dra-gpu'
  variables:
    # The API server puts this in every token that is bound to a pod. No node is called "(none)".
    - name: node
      expression: request.userInfo.?extra[?'authentication.kubernetes.io/node-name'][?0].orValue('(none)')
    - name: allocatable
      expression: >-
        [[dyn(object).?status.?allocatable.orValue({}), dyn(oldObject).?status.?allocatable.orValue({})]].map(pair,
          pair[0].filter(key, !(key in pair[1]) || pair[0][key] != pair[1][key]) +
          pair[1].filter(key, !(key in pair[0])))[0]
    - name: annotations
      expression: >-
        [[dyn(object).metadata.?annotations.orValue({}), dyn(oldObject).metadata.?annotations.orValue({})]].map(pair,
          pair[0].filter(key, !(key in pair[1]) || pair[0][key] != pair[1][key]) +
          pair[1].filter(key, !(key in pair[0])))[0]
    - name: capacity
      expression: >-
        [[dyn(object).?status.?capacity.orValue({}), dyn(oldObject).?status.?capacity.orValue({})]].map(pair,
          pair[0].filter(key, !(key in pair[1]) || pair[0][key] != pair[1][key]) +
          pair[1].filter(key, !(key in pair[0])))[0]
    - name: fields
      expression: >-
        [[dyn(object).?metadata.orValue({}), dyn(oldObject).?metadata.orValue({})]].map(pair,
          pair[0].filter(key, !(key in pair[1]) || pair[0][key] != pair[1][key]) +
          pair[1].filter(key, !(key in pair[0])))[0]
    - name: labels
      expression: >-
        [[dyn(object).metadata.?labels.orValue({}), dyn(oldObject).metadata.?labels.orValue({})]].map(pair,
          pair[0].filter(key, !(key in pair[1]) || pair[0][key] != pair[1][key]) +
          pair[1].filter(key, !(key in pair[0])))[0]
    - name: status
      expression: >-
        [[dyn(object).?status.orValue({}), dyn(oldObject).?status.orValue({})]].map(pair,
          pair[0].filter(key, !(key in pair[1]) || pair[0][key] != pair[1][key]) +
          pair[1].filter(key, !(key in pair[0])))[0]
    - name: otherConditions
      expression: >-
        [dyn(object), dyn(oldObject)].map(node, node.?status.?conditions.orValue([]).filter(condition,
          !(condition.type in ['GPURebootRequired', 'GPUReplacementRequired'])))
  validations:
    - expression: request.name == variables.node
      messageExpression: "'this token may change only node ' + variables.node"
      reason: Forbidden
    - expression: >-
        object.?spec == oldObject.?spec && variables.fields.all(key, key in ['labels', 'annotations', 'managedFields'])
      message: this token may not change a node's spec, owners or finalizers
      reason: Forbidden
    # The exceptions are the labels by which an administrator configures dra-gpu and the GPU Operator.
    - expression: >-
        variables.labels.all(key, key.startsWith('nvidia.com/') && !key.startsWith('nvidia.com/gpu.deploy.') &&
          !(key in ['nvidia.com/device-plugin.config', 'nvidia.com/mig.config', 'nvidia.com/gpu.workload.config']))
      message: this token may change only the labels under nvidia.com/ that describe GPUs
      reason: Forbidden
    - expression: variables.annotations.all(key, key.startsWith('gpu.nvidia.com/'))
      message: this token may change only annotations under gpu.nvidia.com/
      reason: Forbidden
    - expression: >-
        variables.status.all(key, key in ['capacity', 'allocatable', 'conditions']) &&
        variables.otherConditions[0] == variables.otherConditions[1] &&
        (variables.capacity + variables.allocatable).all(key, key.startsWith('nvidia.com/'))
      message: in a node's status, this token may change only capacity and allocatable under nvidia.com/, and dra-gpu's own conditions
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: dra-gpu-events
  labels:
    app.kubernetes.io/name: "dra-gpu"
    app.kubernetes.io/instance: "dra-gpu"
    app.kubernetes.io/version: "0.1.0"
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: ["*"], operations: [CREATE, UPDATE, DELETE], resources: ["events"]}
  matchConditions:
    - name: is-the-driver
      expression: request.userInfo.username == 'system:serviceaccount:dra-gpu:dra-gpu'
  variables:
    # The API server puts this in every token that is bound to a pod. No node is called "(none)".
    - name: node
      expression: request.userInfo.?extra[?'authentication.kubernetes.io/node-name'][?0].orValue('(none)')
  validations:
    - expression: >-
        object.?source.?host.orValue('') == variables.node && object.?reportingInstance.orValue('') == variables.node
      messageExpression: "'this token may report events only as node ' + variables.node"
      reason: Forbidden
    - expression: >-
        object.involvedObject.kind == 'Pod' ||
        (object.involvedObject.kind == 'Node' && object.involvedObject.name == variables.node)
      message: this token may report events only about pods and its own node
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: dra-gpu-pods
  labels:
    app.kubernetes.io/name: "dra-gpu"
    app.kubernetes.io/instance: "dra-gpu"
    app.kubernetes.io/version: "0.1.0"
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: ["*"], operations: [CREATE, UPDATE, DELETE], resources: ["pods"]}
  matchConditions:
    - name: is-the-driver
      expression: request.userInfo.username == 'system:serviceaccount:dra-gpu:dra-gpu'
  variables:
    # The API server puts this in every token that is bound to a pod. No node is called "(none)".
    - name: node
      expression: request.userInfo.?extra[?'authentication.kubernetes.io/node-name'][?0].orValue('(none)')
    - name: annotations
      expression: >-
        [[dyn(object).metadata.?annotations.orValue({}), dyn(oldObject).metadata.?annotations.orValue({})]].map(pair,
          pair[0].filter(key, !(key in pair[1]) || pair[0][key] != pair[1][key]) +
          pair[1].filter(key, !(key in pair[0])))[0]
    - name: fields
      expression: >-
        [[dyn(object).?metadata.orValue({}), dyn(oldObject).?metadata.orValue({})]].map(pair,
          pair[0].filter(key, !(key in pair[1]) || pair[0][key] != pair[1][key]) +
          pair[1].filter(key, !(key in pair[0])))[0]
    - name: statuses
      expression: "oldObject.?status.?initContainerStatuses.orValue([]) + oldObject.?status.?containerStatuses.orValue([])"
  validations:
    - expression: oldObject.spec.?nodeName.orValue('') == variables.node
      messageExpression: "'this token may change only the pods of node ' + variables.node"
      reason: Forbidden
    - expression: >-
        request.operation == 'DELETE' ||
        object.spec == oldObject.spec && variables.fields.all(key, key in ['annotations', 'managedFields']) &&
        variables.annotations.all(key, key == 'gpu.nvidia.com/retry')
      message: in a pod, this token may change only the annotation gpu.nvidia.com/retry
      reason: Forbidden
    - expression: >-
        request.operation != 'DELETE' ||
        oldObject.?status.?phase.orValue('') == 'Pending' && variables.statuses.all(status,
          !has(status.containerID) && status.restartCount == 0 && !status.?lastState.?terminated.hasValue())
      message: this token may delete only pods in which no container has started
      reason: Forbidden
    - expression: >-
        request.operation != 'DELETE' ||
        oldObject.metadata.?ownerReferences.orValue([]).exists(owner, owner.?controller.orValue(false) &&
          owner.apiVersion + '/' + owner.kind in
          ['apps/v1/ReplicaSet', 'apps/v1/StatefulSet', 'apps/v1/DaemonSet', 'v1/ReplicationController', 'batch/v1/Job'])
      message: this token may delete only pods that a controller replaces
      reason: Forbidden
    - expression: >-
        request.operation != 'DELETE' || has(oldObject.spec.resourceClaims) ||
        dyn(oldObject).?status.?extendedResourceClaimStatus.hasValue() ||
        (oldObject.spec.?initContainers.orValue([]) + oldObject.spec.containers).exists(container,
          dyn(container).?resources.?limits.orValue({}).exists(name, name.startsWith('nvidia.com/')))
      message: this token may delete only pods that have a claim or ask for a resource under nvidia.com/
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: dra-gpu-claims
  labels:
    app.kubernetes.io/name: "dra-gpu"
    app.kubernetes.io/instance: "dra-gpu"
    app.kubernetes.io/version: "0.1.0"
spec:
  policyName: dra-gpu-claims
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: dra-gpu-slices
  labels:
    app.kubernetes.io/name: "dra-gpu"
    app.kubernetes.io/instance: "dra-gpu"
    app.kubernetes.io/version: "0.1.0"
spec:
  policyName: dra-gpu-slices
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: dra-gpu-nodes
  labels:
    app.kubernetes.io/name: "dra-gpu"
    app.kubernetes.io/instance: "dra-gpu"
    app.kubernetes.io/version: "0.1.0"
spec:
  policyName: dra-gpu-nodes
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: dra-gpu-events
  labels:
    app.kubernetes.io/name: "dra-gpu"
    app.kubernetes.io/instance: "dra-gpu"
    app.kubernetes.io/version: "0.1.0"
spec:
  policyName: dra-gpu-events
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: dra-gpu-pods
  labels:
    app.kubernetes.io/name: "dra-gpu"
    app.kubernetes.io/instance: "dra-gpu"
    app.kubernetes.io/version: "0.1.0"
spec:
  policyName: dra-gpu-pods
  validationActions: [Deny]
