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
  # The scheduler's updates end here, which costs the API server far less than a validation.
  matchConditions:
    - name: is-new-or-changes-queue
      expression: >-
        request.operation != 'UPDATE' ||
        object.?spec.?jobTemplate.?spec.?queue.or(object.?spec.?queue).orValue('') !=
        oldObject.?spec.?jobTemplate.?spec.?queue.or(oldObject.?spec.?queue).orValue('')
  variables:
    - name: queue
      expression: >-
        object.?spec.?jobTemplate.?spec.?queue.or(object.?spec.?queue).orValue('')
    # Its Jobs are redirected, and then checked.
    - name: redirected
      expression: >-
        request.kind.kind == 'CronJob' && has(namespaceObject.metadata.labels) &&
        namespaceObject.metadata.labels[?'queueledger.io/redirect'].orValue('') == 'true'
    # A Job from before the label needs a new PodGroup whenever it restarts. Volcano's controller
    # also makes `podgroup-<uid>` for a pod, with whatever owners the tenant wrote in that pod.
    - name: continuesAJob
      expression: >-
        request.kind.kind == 'PodGroup' && request.operation == 'CREATE' &&
        !object.metadata.name.startsWith('podgroup-') &&
        object.metadata.?ownerReferences.orValue([]).exists(owner,
        owner.apiVersion == 'batch.volcano.sh/v1alpha1' && owner.kind == 'Job' &&
        object.metadata.name == owner.name + '-' + owner.uid) &&
        authorizer.group('batch.volcano.sh').resource('jobs')
        .subresource('status').check('update').allowed()
  validations:
    - expression: >-
        variables.queue.matches('^(nq[.]|namespace/)') ||
        variables.redirected || variables.continuesAJob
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
