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
        request.kind.kind == 'Pod' ?
        object.?metadata.?annotations[?'scheduling.volcano.sh/queue-name'].orValue('') :
        object.?spec.?jobTemplate.?spec.?queue.or(object.?spec.?queue).orValue('')
    - name: shortened
      expression: >-
        size(variables.queue) == 63 && size(variables.queue.split('.')) == 2 &&
        (variables.queue.startsWith('nq.' + request.namespace + '-') ||
        ('nq.' + request.namespace).startsWith(variables.queue.substring(0, 42)))
  validations:
    - expression: "!variables.queue.startsWith('nqp.')"
      reason: Forbidden
      messageExpression: >-
        'Queue ' + variables.queue + ' has children and takes no workloads; name a leaf'
    - expression: >-
        !variables.queue.startsWith('nq.') ||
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
---
# A creation has no precondition, so this refuses a mirror that was planned from an earlier version
# of its QueueGrant. It fails open: the API server can be slow to find a parameter's kind.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: queueledger-fence
spec:
  failurePolicy: Ignore
  paramKind: {apiVersion: queueledger.io/v1alpha1, kind: QueueGrant}
  matchConstraints:
    objectSelector:
      matchLabels: {app.kubernetes.io/managed-by: queueledger}
    resourceRules:
      - apiGroups: [scheduling.volcano.sh]
        apiVersions: [v1beta1]
        resources: [queues]
        operations: [CREATE]
  matchConditions:
    - name: planned-from-this-grant
      expression: >-
        object.metadata.?annotations[?'queueledger.io/planned-from'].orValue('')
        .startsWith(params.metadata.name + '/')
  validations:
    - expression: >-
        int(object.metadata.annotations['queueledger.io/planned-from'].split('/')[1]) >=
        int(params.metadata.resourceVersion)
      reason: Forbidden
      messageExpression: >-
        'this mirror is out of date: its QueueGrant is now at version ' +
        params.metadata.resourceVersion
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: queueledger-fence
spec:
  policyName: queueledger-fence
  validationActions: [Deny]
  paramRef:
    selector: {}
    parameterNotFoundAction: Allow
