apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata:
  name: queues.queueledger.io
webhooks:
  # This only gives early feedback. The reconciler enforces the same rules.
  - name: namespacequeues.queueledger.io
    admissionReviewVersions: [v1]
    sideEffects: None
    failurePolicy: Ignore
    timeoutSeconds: 10
    clientConfig:
      service: {name: queueledger-admission, namespace: queueledger-system, path: /namespacequeues}
    rules:
      - apiGroups: [scheduling.volcano.sh]
        apiVersions: [v1beta1]
        resources: [namespacequeues]
        operations: [CREATE, UPDATE, DELETE]
    matchConditions:
      - name: spec-changes
        expression: >-
          request.operation != 'UPDATE' || object.spec != oldObject.spec
  # This too is only feedback, for the administrator who annotates a Queue.
  - name: parents.queueledger.io
    admissionReviewVersions: [v1]
    sideEffects: None
    failurePolicy: Ignore
    timeoutSeconds: 10
    clientConfig:
      service: {name: queueledger-admission, namespace: queueledger-system, path: /queues}
    rules:
      - apiGroups: [scheduling.volcano.sh]
        apiVersions: [v1beta1]
        resources: [queues]
        operations: [CREATE, UPDATE]
    matchConditions:
      - name: our-annotations-change
        expression: >-
          ['queueledger.io/allowed-namespaces', 'queueledger.io/namespace-limits'].exists(key,
          object.metadata.?annotations[?key].orValue('') !=
          (request.operation == 'CREATE' ? '' : oldObject.metadata.?annotations[?key].orValue('')))
  # Fails open, so that admitted Jobs get their PodGroups while the service is down.
  - name: mirrors.queueledger.io
    admissionReviewVersions: [v1]
    sideEffects: None
    failurePolicy: Ignore
    timeoutSeconds: 5
    clientConfig:
      service: {name: queueledger-admission, namespace: queueledger-system, path: /mirrors}
    rules:
      - apiGroups: [scheduling.volcano.sh]
        apiVersions: [v1beta1]
        resources: [podgroups]
        operations: [CREATE, UPDATE]
      - apiGroups: [batch.volcano.sh]
        apiVersions: [v1alpha1]
        resources: [jobs, cronjobs]
        operations: [CREATE, UPDATE]
    matchConditions:
      - name: names-a-mirror
        expression: >-
          object.?spec.?jobTemplate.?spec.?queue.or(object.?spec.?queue).orValue('')
          .matches('^nq[.].*[.]')
      - name: queue-is-new
        expression: >-
          request.operation == 'CREATE' ||
          object.?spec.?jobTemplate.?spec.?queue.or(object.?spec.?queue).orValue('') !=
          oldObject.?spec.?jobTemplate.?spec.?queue.or(oldObject.?spec.?queue).orValue('')
  # Fails closed, because no policy can tell which namespace owns a shortened name.
  - name: shortened-mirrors.queueledger.io
    admissionReviewVersions: [v1]
    sideEffects: None
    failurePolicy: Fail
    timeoutSeconds: 10
    clientConfig:
      service: {name: queueledger-admission, namespace: queueledger-system, path: /mirrors}
    rules:
      - apiGroups: [scheduling.volcano.sh]
        apiVersions: [v1beta1]
        resources: [podgroups]
        operations: [CREATE, UPDATE]
      - apiGroups: [batch.volcano.sh]
        apiVersions: [v1alpha1]
        resources: [jobs, cronjobs]
        operations: [CREATE, UPDATE]
    matchConditions:
      - name: names-a-shortened-mirror
        expression: >-
          object.?spec.?jobTemplate.?spec.?queue.or(object.?spec.?queue).orValue('')
          .matches('^nq[.][^.]*$')
      - name: queue-is-new
        expression: >-
          request.operation == 'CREATE' ||
          object.?spec.?jobTemplate.?spec.?queue.or(object.?spec.?queue).orValue('') !=
          oldObject.?spec.?jobTemplate.?spec.?queue.or(oldObject.?spec.?queue).orValue('')
