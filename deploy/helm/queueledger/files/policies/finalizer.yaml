# A guarantee is charged to its NamespaceQueue, so the NamespaceQueue must outlive its mirror.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: queueledger-finalizer
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [scheduling.volcano.sh]
        apiVersions: [v1beta1]
        resources: [namespacequeues]
        operations: [UPDATE]
  matchConditions:
    - name: had-it
      expression: >-
        'scheduling.volcano.sh/namespacequeue-protection' in oldObject.metadata.?finalizers.orValue([])
    - name: loses-it
      expression: >-
        !('scheduling.volcano.sh/namespacequeue-protection' in object.metadata.?finalizers.orValue([]))
  validations:
    # The kind's controller, ours or Volcano's, and whoever may uninstall it.
    - expression: >-
        authorizer.group('scheduling.volcano.sh').resource('namespacequeues')
        .subresource('status').check('update').allowed() ||
        authorizer.group('apiextensions.k8s.io').resource('customresourcedefinitions')
        .name('namespacequeues.scheduling.volcano.sh').check('delete').allowed()
      reason: Forbidden
      message: >-
        keep the finalizer scheduling.volcano.sh/namespacequeue-protection (apply, do not replace);
        it is removed once the queue is deleted and drained, or by a cluster administrator
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: queueledger-finalizer
spec:
  policyName: queueledger-finalizer
  validationActions: [Deny]
