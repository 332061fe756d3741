# A mirror never changes its parent, and never turns from a leaf into a parent.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: queueledger-queues
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [scheduling.volcano.sh]
        apiVersions: [v1beta1]
        resources: [queues]
        operations: [CREATE, UPDATE]
  variables:
    - name: parent
      expression: object.?spec.?parent.orValue('')
    - name: unchanged
      expression: >-
        request.operation == 'UPDATE' && variables.parent == oldObject.?spec.?parent.orValue('')
    - name: mirror
      expression: object.metadata.?annotations[?'queueledger.io/mirror-of'].hasValue()
  validations:
    - expression: >-
        variables.unchanged ||
        !variables.parent.startsWith('nq.') && (variables.mirror || !variables.parent.startsWith('nqp.'))
      reason: Forbidden
      messageExpression: >-
        'Queue ' + variables.parent + ' mirrors a NamespaceQueue; add children as NamespaceQueues'
    - expression: "!variables.mirror || request.operation == 'CREATE' || variables.unchanged"
      reason: Forbidden
      message: this Queue mirrors a NamespaceQueue; change spec.parent there
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: queueledger-queues
spec:
  policyName: queueledger-queues
  validationActions: [Deny]
