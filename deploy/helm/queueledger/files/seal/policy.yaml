# Not to be installed: the reconciler fills in `sealed` and writes it. The list is inline because a
# policy with a parameter either denies or admits everything while the API server finds its kind.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: queueledger-sealed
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
      - apiGroups: [bus.volcano.sh]
        apiVersions: [v1alpha1]
        resources: [commands]
        operations: [CREATE, UPDATE]
      - apiGroups: [scheduling.volcano.sh]
        apiVersions: [v1beta1]
        resources: [queues]
        operations: [DELETE]
  # The scheduler's updates end here, which costs the API server far less than a validation.
  matchConditions:
    - name: is-new-or-changes-queue
      expression: >-
        request.operation != 'UPDATE' || request.kind.kind == 'Command' ||
        object.?spec.?jobTemplate.?spec.?queue.or(object.?spec.?queue).orValue('') !=
        oldObject.?spec.?jobTemplate.?spec.?queue.or(oldObject.?spec.?queue).orValue('')
  variables:
    - name: sealed
      expression: "[]"
    - name: queue
      expression: >-
        object.?spec.?jobTemplate.?spec.?queue.or(object.?spec.?queue).orValue('')
    # Its Jobs are redirected, and then checked.
    - name: redirected
      expression: >-
        request.kind.kind == 'CronJob' && has(namespaceObject.metadata.labels) &&
        namespaceObject.metadata.labels[?'queueledger.io/redirect'].orValue('') == 'true'
  validations:
    - expression: >-
        request.kind.kind in ['Queue', 'Command'] || variables.redirected ||
        !((variables.queue == '' ? 'default' : variables.queue) in variables.sealed)
      reason: Forbidden
      messageExpression: >-
        'Queue ' + variables.queue + ' is a parent of NamespaceQueues and takes no workloads; ' +
        'create a NamespaceQueue and set the queue to namespace/<name>'
    - expression: >-
        request.kind.kind != 'Command' || object.?target.?kind.orValue('') != 'Queue' ||
        !(object.?target.?name.orValue('') in variables.sealed) ||
        authorizer.group('scheduling.volcano.sh').resource('queues')
        .name(object.target.name).check('update').allowed()
      reason: Forbidden
      message: only those who may update a parent of NamespaceQueues may close or open it
    - expression: request.kind.kind != 'Queue' || !(oldObject.metadata.name in variables.sealed)
      reason: Forbidden
      message: >-
        this Queue is a parent of NamespaceQueues; remove the annotation
        queueledger.io/allowed-namespaces and let them drain first
