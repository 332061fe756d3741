# A workload may name only a leaf mirror of its own namespace. CEL cannot hash, so the owner of a
# shortened name (63 characters, one dot) is checked by a webhook that fails closed.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: queueledger-mirrors
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [scheduling.volcano.sh]
        apiVersions: [v1beta1]
        resources: [podgroups]
        operations: [CREATE, UPDATE]
      - apiGroups: [batch.volcano.sh]
        apiVersions: [v1alpha1]
        resources: [jobs, cronjobs]
        operations: [CREATE, UPDATE]
      - apiGroups: [""]
        apiVersions: [v1]
        resources: [pods]
        operations: [CREATE]
  variables:
    - name: queue
      expression: >-
        request.kind.kind == 'Pod' ?
        object.?metadata.?annotations[?'scheduling.volcano.sh/queue-name'].orValue('') :
        object.?spec.?jobTemplate.?spec.?queue.or(object.?spec.?queue).orValue('')
    - name: unchanged
      expression: >-
        request.operation == 'UPDATE' && variables.queue ==
        oldObject.?spec.?jobTemplate.?spec.?queue.or(oldObject.?spec.?queue).orValue('')
    - name: shortened
      expression: >-
        size(variables.queue) == 63 && size(variables.queue.split('.')) == 2 &&
        (variables.queue.startsWith('nq.' + request.namespace + '-') ||
        ('nq.' + request.namespace).startsWith(variables.queue.substring(0, 42)))
  validations:
    - expression: "!variables.queue.startsWith('nqp.') || variables.unchanged"
      reason: Forbidden
      messageExpression: >-
        'Queue ' + variables.queue + ' has children and takes no workloads; name a leaf'
    - expression: >-
        !variables.queue.startsWith('nq.') || variables.unchanged ||
        variables.queue.startsWith('nq.' + request.namespace + '.') || variables.shortened
      reason: Forbidden
      messageExpression: >-
        'Queue ' + variables.queue + ' belongs to another namespace; use namespace/<name>'
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: queueledger-mirrors
spec:
  policyName: queueledger-mirrors
  validationActions: [Deny]
