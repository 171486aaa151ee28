{{- $v := include "dra-gpu.values" . | fromYaml }}
{{- if $v.admissionPolicies.checkClaims -}}
# Catches at `kubectl apply` the mistakes that would otherwise leave a pod in ContainerCreating.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ include "dra-gpu.fullname" . }}-claims
  labels: {{- include "dra-gpu.labels" . | nindent 4 }}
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
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ include "dra-gpu.fullname" . }}-claims
  labels: {{- include "dra-gpu.labels" . | nindent 4 }}
spec:
  policyName: {{ include "dra-gpu.fullname" . }}-claims
  validationActions: [Deny]
{{- end }}
