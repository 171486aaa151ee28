{{- $v := include "dra-gpu.values" . | fromYaml }}
{{- if $v.makeRoom.enabled }}
{{- $own := dict "root" . "account" (printf "%s-make-room" (include "dra-gpu.fullname" .)) -}}
{{ include "dra-gpu.driverPolicy" (merge (dict "name" "room-nodes" "group" "" "resources" (list "nodes")) $own) }}
    {{- range $name, $path := dict "fields" ".?metadata" "annotations" ".metadata.?annotations" }}
    {{- include "dra-gpu.changedKeys" (list $name $path) | nindent 4 }}
    {{- end }}
  validations:
    - expression: >-
        object.?spec == oldObject.?spec && variables.fields.all(key, key in ['annotations', 'managedFields']) &&
        variables.annotations.all(key, key.matches('^keep(-for-legacy)?[.]gpu[.]nvidia[.]com/'))
      message: in a node, this token may change only the orders that keep a GPU for a pod
      reason: Forbidden
---
{{ include "dra-gpu.driverPolicy" (merge (dict "name" "room-pods" "group" "" "resources" (list "pods/status")) $own) }}
    {{- range $name, $path := dict "fields" ".?metadata" "status" ".?status" }}
    {{- include "dra-gpu.changedKeys" (list $name $path) | nindent 4 }}
    {{- end }}
  validations:
    - expression: >-
        !has(oldObject.spec.nodeName) && variables.fields.all(key, key == 'managedFields') &&
        variables.status.all(key, key == 'nominatedNodeName')
      message: in a pod, this token may change only the nominated node, and only before the pod is bound
      reason: Forbidden
---
{{ include "dra-gpu.driverPolicy" (merge (dict "name" "room-claims" "group" "resource.k8s.io" "resources" (list "resourceclaims" "resourceclaims/status")) $own) }}
    {{- range $name, $path := dict "fields" ".?metadata" "status" ".?status" }}
    {{- include "dra-gpu.changedKeys" (list $name $path) | nindent 4 }}
    {{- end }}
    - name: results
      expression: "[object, oldObject].map(claim, dyn(claim).?status.?allocation.?devices.?results.orValue([]))"
  validations:
    - expression: size(dyn(oldObject).?status.?reservedFor.orValue([])) == 0
      message: this token may not change a claim that a pod uses
      reason: Forbidden
    - expression: >-
        variables.fields.all(key, key == 'managedFields' || key == 'finalizers' &&
          object.metadata.?finalizers.orValue([]) ==
          oldObject.metadata.?finalizers.orValue([]) + ['resource.kubernetes.io/delete-protection']) &&
        variables.status.all(key, key == 'allocation')
      message: in a claim, this token may only change the allocation and add Kubernetes' finalizer
      reason: Forbidden
    - expression: >-
        variables.results.all(results, results.all(result,
          result.driver == 'gpu.nvidia.com' && !result.?adminAccess.orValue(false)))
      message: this token may allocate only devices of gpu.nvidia.com, and without admin access
      reason: Forbidden
---
{{ include "dra-gpu.driverPolicy" (merge (dict "name" "room-evict" "group" "" "resources" (list "pods/eviction") "podsAsParams" true) $own) }}
  validations:
    - expression: >-
        params == null || params.metadata.name != request.name || has(params.spec.resourceClaims) ||
        dyn(params).?status.?extendedResourceClaimStatus.hasValue() ||
        (params.spec.?initContainers.orValue([]) + params.spec.containers).exists(container,
          dyn(container).?resources.?limits.orValue({}).exists(name, name.startsWith('nvidia.com/')))
      message: this token may evict only pods that have a claim or ask for a resource under nvidia.com/
      reason: Forbidden
{{- end }}
