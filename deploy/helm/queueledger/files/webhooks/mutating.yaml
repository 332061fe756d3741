# Mutating webhooks run in the order of their names, and this one must follow Volcano's, which
# can supply a namespace/<name>. Workloads on ordinary Queues never reach it.
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: workloads.queueledger.io
webhooks:
  - name: references.queueledger.io
    admissionReviewVersions: [v1]
    sideEffects: None
    failurePolicy: Fail
    timeoutSeconds: 10
    clientConfig:
      service: {name: queueledger-admission, namespace: queueledger-system, path: /resolve}
    rules:
      - apiGroups: [scheduling.volcano.sh]
        apiVersions: [v1beta1]
        resources: [podgroups]
        operations: [CREATE, UPDATE]
      - apiGroups: [batch.volcano.sh]
        apiVersions: [v1alpha1]
        resources: [jobs, cronjobs]
        operations: [CREATE, UPDATE]
      - apiGroups: [flow.volcano.sh]
        apiVersions: [v1alpha1]
        resources: [jobtemplates, jobflows]
        operations: [CREATE, UPDATE]
      - apiGroups: [""]
        apiVersions: [v1]
        resources: [pods]
        operations: [CREATE, UPDATE]
    matchConditions:
      - name: names-a-namespace-queue
        expression: >-
          request.kind.kind == 'JobFlow' ?
          object.?spec.?flows.orValue([]).exists(flow,
          flow.?patch.?jobSpec.?queue.orValue('').startsWith('namespace/')) :
          (request.kind.kind == 'Pod' ?
          object.?metadata.?annotations[?'scheduling.volcano.sh/queue-name'].orValue('') :
          object.?spec.?jobTemplate.?spec.?queue.or(object.?spec.?queue).orValue(''))
          .startsWith('namespace/')
  - name: defaults.queueledger.io
    admissionReviewVersions: [v1]
    sideEffects: None
    failurePolicy: Fail
    timeoutSeconds: 10
    clientConfig:
      service: {name: queueledger-admission, namespace: queueledger-system, path: /default}
    namespaceSelector:
      matchExpressions:
        - {key: queueledger.io/default-queue, operator: Exists}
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
      - name: names-no-queue
        expression: >-
          object.?spec.?jobTemplate.?spec.?queue.or(object.?spec.?queue).orValue('')
          in ['', 'default']
      - name: is-new-or-was-defaulted
        expression: >-
          request.operation == 'CREATE' ||
          oldObject.?spec.?jobTemplate.?spec.?queue.or(oldObject.?spec.?queue).orValue('')
          .startsWith('nq.')
  # Fails open: while the service is down, a workload stays on the Queue that it names. A CronJob or
  # a pod is redirected through its Jobs or its PodGroup, and a Job's PodGroup stays with its Job.
  - name: redirects.queueledger.io
    admissionReviewVersions: [v1]
    sideEffects: None
    failurePolicy: Ignore
    timeoutSeconds: 10
    clientConfig:
      service: {name: queueledger-admission, namespace: queueledger-system, path: /redirect}
    namespaceSelector:
      matchLabels:
        queueledger.io/redirect: "true"
    rules:
      - apiGroups: [scheduling.volcano.sh]
        apiVersions: [v1beta1]
        resources: [podgroups]
        operations: [CREATE, UPDATE]
      - apiGroups: [batch.volcano.sh]
        apiVersions: [v1alpha1]
        resources: [jobs]
        operations: [CREATE, UPDATE]
    matchConditions:
      - name: names-a-cluster-queue
        expression: "!object.?spec.?queue.orValue('').matches('^(nqp?[.]|namespace/)')"
      - name: is-new-or-was-redirected
        expression: >-
          request.operation == 'CREATE' || oldObject.?spec.?queue.orValue('').startsWith('nq.')
      - name: is-not-a-jobs-pod-group
        expression: >-
          request.kind.kind != 'PodGroup' ||
          !object.metadata.?ownerReferences.orValue([]).exists(owner,
          owner.apiVersion == 'batch.volcano.sh/v1alpha1' && owner.kind == 'Job')
