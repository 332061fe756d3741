# Volcano checks a PodGroup's queue only at creation, and the charge follows the queue. The phase
# is no guide to whether pods run: a tenant can write it, or raise minMember to make it Pending.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: queueledger-fixed
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [scheduling.volcano.sh]
        apiVersions: [v1beta1]
        resources: [podgroups]
        operations: [UPDATE]
  matchConditions:
    - name: queue-changes
      expression: object.?spec.?queue.orValue('') != oldObject.?spec.?queue.orValue('')
  variables:
    - name: was
      expression: oldObject.?spec.?queue.orValue('')
    - name: fixed
      expression: >-
        variables.was.startsWith('nq.') || object.?spec.?queue.orValue('').startsWith('nq.') ||
        has(namespaceObject.metadata.labels) &&
        namespaceObject.metadata.labels[?'queueledger.io/fixed-queues'].orValue('') == 'true'
  validations:
    # Not the right to update Queues: Volcano's controller has it, and acts on a tenant's StatefulSet.
    - expression: >-
        !variables.fixed ||
        authorizer.group('queueledger.io').resource('queuegrants').check('update').allowed()
      reason: Forbidden
      messageExpression: >-
        'this PodGroup cannot change its queue, ' + variables.was +
        '; delete the workload and submit it to the other queue'
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: queueledger-fixed
spec:
  policyName: queueledger-fixed
  validationActions: [Deny]
