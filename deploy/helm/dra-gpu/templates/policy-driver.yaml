{{- $v := include "dra-gpu.values" . | fromYaml }}
{{- if $v.admissionPolicies.confineDriver -}}
{{ include "dra-gpu.driverPolicy" (dict "root" . "name" "slices" "group" "resource.k8s.io" "resources" (list "resourceslices")) }}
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
{{ include "dra-gpu.driverPolicy" (dict "root" . "name" "nodes" "group" "" "resources" (list "nodes" "nodes/status")) }}
    {{- range $name, $path := dict "fields" ".?metadata" "labels" ".metadata.?labels" "annotations" ".metadata.?annotations" "status" ".?status" "capacity" ".?status.?capacity" "allocatable" ".?status.?allocatable" }}
    {{- include "dra-gpu.changedKeys" (list $name $path) | nindent 4 }}
    {{- end }}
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
{{ include "dra-gpu.driverPolicy" (dict "root" . "name" "events" "group" "" "resources" (list "events")) }}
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
{{- /* Present even while the right is not granted, so that turning it on leaves no unguarded moment. */}}
---
{{ include "dra-gpu.driverPolicy" (dict "root" . "name" "pods" "group" "" "resources" (list "pods")) }}
    {{- range $name, $path := dict "fields" ".?metadata" "annotations" ".metadata.?annotations" }}
    {{- include "dra-gpu.changedKeys" (list $name $path) | nindent 4 }}
    {{- end }}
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
{{- if or $v.evictFromFailedGpus $v.evictOverusingPods }}
---
# An Eviction does not say where its pod runs. So the pods of its namespace are this policy's parameters.
{{ include "dra-gpu.driverPolicy" (dict "root" . "name" "evictions" "group" "" "resources" (list "pods/eviction") "podsAsParams" true) }}
  validations:
    - expression: params == null || params.metadata.name != request.name || params.spec.?nodeName.orValue('') == variables.node
      messageExpression: "'this token may evict only the pods of node ' + variables.node"
      reason: Forbidden
{{- end }}
{{- end }}
