# Reads everything in the ledger and changes nothing. `auditlogs` is not a stored kind: the API
# asks Kubernetes about it before it hands out the log, its digest or its quarantined events.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: queueledger-auditor
rules:
  - apiGroups: [queueledger.io]
    resources: [namespaceusages, ratecards, budgets, adjustments]
    verbs: [get, list, watch]
  - apiGroups: [queueledger.io]
    resources: [auditlogs]
    verbs: [get]
