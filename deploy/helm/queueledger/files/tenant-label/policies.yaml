# Names whoever changes the labels of a Namespace that has, gains or loses a tenant label. A webhook
# could delay Namespaces while the service is down, so this is installed only where the API server
# has MutatingAdmissionPolicy. The subresources can change labels too.
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingAdmissionPolicy
metadata:
  name: queueledger-namespace-changed-by
spec:
  failurePolicy: Ignore
  reinvocationPolicy: IfNeeded
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        resources: [namespaces, namespaces/status, namespaces/finalize]
        operations: [CREATE, UPDATE]
  matchConditions:
    - name: has-a-tenant-or-an-author
      expression: >-
        [object, oldObject].exists(each, each != null && (
        each.metadata.?labels[?'queueledger.io/tenant'].hasValue() ||
        each.metadata.?annotations[?'queueledger.io/changed-by'].hasValue()))
  variables:
    - name: isRelabelled
      expression: >-
        [object, oldObject].exists(each,
        each != null && each.metadata.?labels[?'queueledger.io/tenant'].hasValue()) &&
        (oldObject == null || object.metadata.?labels != oldObject.metadata.?labels)
    - name: wanted
      expression: >-
        variables.isRelabelled ?
        request.userInfo.username + '@' + (oldObject == null ? '0' : oldObject.metadata.resourceVersion) :
        oldObject == null ? '' : oldObject.metadata.?annotations[?'queueledger.io/changed-by'].orValue('')
  mutations:
    - patchType: JSONPatch
      jsonPatch:
        expression: >-
          object.metadata.?annotations[?'queueledger.io/changed-by'].orValue('') == variables.wanted ? [] :
          variables.wanted == '' ?
          [JSONPatch{op: 'remove', path: '/metadata/annotations/queueledger.io~1changed-by'}] :
          has(object.metadata.annotations) ?
          [JSONPatch{op: 'add', path: '/metadata/annotations/queueledger.io~1changed-by', value: variables.wanted}] :
          [JSONPatch{op: 'add', path: '/metadata/annotations', value: {'queueledger.io/changed-by': variables.wanted}}]
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingAdmissionPolicyBinding
metadata:
  name: queueledger-namespace-changed-by
spec:
  policyName: queueledger-namespace-changed-by
---
# It refuses nothing while the policy above works.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: queueledger-namespace-changed-by
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        resources: [namespaces, namespaces/status, namespaces/finalize]
        operations: [CREATE, UPDATE]
  matchConditions:
    - name: sets-it
      expression: >-
        !(object.metadata.?annotations[?'queueledger.io/changed-by'].orValue('') in ['',
        oldObject == null ? '' : oldObject.metadata.?annotations[?'queueledger.io/changed-by'].orValue('')])
  validations:
    - expression: >-
        object.metadata.annotations['queueledger.io/changed-by'] == request.userInfo.username + '@' +
        (oldObject == null ? '0' : oldObject.metadata.resourceVersion)
      reason: Forbidden
      message: queueledger sets the annotation queueledger.io/changed-by; leave it out
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: queueledger-namespace-changed-by
spec:
  policyName: queueledger-namespace-changed-by
  validationActions: [Deny]
