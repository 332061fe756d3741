# Volcano carries out a Command from any namespace on any Queue.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: queueledger-commands
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [bus.volcano.sh]
        apiVersions: [v1alpha1]
        resources: [commands]
        operations: [CREATE, UPDATE]
  matchConditions:
    - name: aimed-at-a-mirror
      expression: >-
        object.?target.?kind.orValue('') == 'Queue' &&
        object.?target.?name.orValue('').matches('^nqp?[.]')
  validations:
    - expression: >-
        authorizer.group('scheduling.volcano.sh').resource('queues')
        .name(object.target.name).check('update').allowed()
      reason: Forbidden
      message: this Queue mirrors a NamespaceQueue; set spec.state there to close or open it
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: queueledger-commands
spec:
  policyName: queueledger-commands
  validationActions: [Deny]
