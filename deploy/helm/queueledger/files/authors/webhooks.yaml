# Both fail open: while the service is down, the author is unknown.
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: authors.queueledger.io
webhooks:
  - name: changed-by.queueledger.io
    admissionReviewVersions: [v1]
    sideEffects: None
    failurePolicy: Ignore
    reinvocationPolicy: IfNeeded
    timeoutSeconds: 5
    clientConfig:
      service: {name: queueledger-admission, namespace: queueledger-system, path: /changed-by}
    rules:
      - apiGroups: [scheduling.volcano.sh]
        apiVersions: [v1beta1]
        resources: [namespacequeues]
        operations: [CREATE, UPDATE]
    matchConditions:
      - name: is-more-than-a-finalizer
        expression: >-
          oldObject == null || object.?spec != oldObject.?spec ||
          object.metadata.?labels != oldObject.metadata.?labels ||
          object.metadata.?annotations != oldObject.metadata.?annotations
  - name: deleted-by.queueledger.io
    admissionReviewVersions: [v1]
    sideEffects: NoneOnDryRun
    failurePolicy: Ignore
    timeoutSeconds: 5
    clientConfig:
      service: {name: queueledger-admission, namespace: queueledger-system, path: /deleted-by}
    rules:
      - apiGroups: [scheduling.volcano.sh]
        apiVersions: [v1beta1]
        resources: [namespacequeues]
        operations: [DELETE]
      - apiGroups: [queueledger.io]
        apiVersions: [v1alpha1]
        resources: [ratecards, budgets, adjustments]
        operations: [DELETE]
    matchConditions:
      - name: is-no-dry-run
        expression: "!request.?dryRun.orValue(false)"
      - name: is-not-deleted-yet
        expression: "!has(oldObject.metadata.deletionTimestamp)"
      - name: is-not-marked-yet
        expression: >-
          oldObject.metadata.?annotations[?'queueledger.io/deleted-by'].orValue('') !=
          request.userInfo.username
      # The mark gives the object a new resourceVersion, which would fail the precondition.
      - name: accepts-any-version
        expression: "!request.?options.?preconditions.?resourceVersion.hasValue()"
      - name: is-not-the-namespace-controller
        expression: >-
          !(request.userInfo.username in
          ['system:serviceaccount:kube-system:namespace-controller', 'system:kube-controller-manager'])
