# For namespaces labelled queueledger.io/require-namespace-queue=true.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: queueledger-required
spec:
  failurePolicy: Fail
  matchConstraints:
    namespaceSelector:
      matchLabels:
        queueledger.io/require-namespace-queue: "true"
    resourceRules:
      - apiGroups: [scheduling.volcano.sh]
        apiVersions: [v1beta1]
        resources: [podgroups]
        operations: [CREATE, UPDATE]
      - apiGroups: [batch.volcano.sh]
        apiVersions: [v1alpha1]
        resources: [jobs, cronjobs]
        operations: [CREATE, UPDATE]
  variables:
    - name: queue
      expression: >-
        object.?spec.?jobTemplate.?spec.?queue.or(object.?spec.?queue).orValue('')
    - name: unchanged
      expression: >-
        request.operation == 'UPDATE' && variables.queue ==
        oldObject.?spec.?jobTemplate.?spec.?queue.or(oldObject.?spec.?queue).orValue('')
  validations:
    - expression: variables.queue.matches('^(nq[.]|namespace/)') || variables.unchanged
      reason: Forbidden
      messageExpression: >-
        'workloads in namespace ' + request.namespace +
        ' must use one of its NamespaceQueues: set the queue to namespace/<name>'
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: queueledger-required
spec:
  policyName: queueledger-required
  validationActions: [Deny]
