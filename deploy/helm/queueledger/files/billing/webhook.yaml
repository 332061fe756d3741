# Fails open, so that prices can be applied along with the service itself. The policy beside it
# keeps authors true meanwhile, and conflicting cards are refused again when they are read.
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: billing.queueledger.io
webhooks:
  - name: authors.queueledger.io
    admissionReviewVersions: [v1]
    sideEffects: None
    failurePolicy: Ignore
    timeoutSeconds: 10
    clientConfig:
      service: {name: queueledger-admission, namespace: queueledger-system, path: /billing}
    rules:
      - apiGroups: [queueledger.io]
        apiVersions: [v1alpha1]
        resources: [ratecards, budgets, adjustments]
        operations: [CREATE, UPDATE]
