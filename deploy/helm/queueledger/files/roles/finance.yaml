# For whoever sets prices and closes months. Bind it with a ClusterRoleBinding.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: queueledger-finance
rules:
  - apiGroups: [queueledger.io]
    resources: [namespaceusages]
    verbs: [get, list, watch]
  - apiGroups: [queueledger.io]
    resources: [ratecards, budgets, adjustments]
    verbs: [get, list, watch, create, update, patch, delete]
  # Budgets' alerts. RBAC cannot select Events by their object.
  - apiGroups: [""]
    resources: [events]
    verbs: [get, list, watch]
  # No such objects exist: the API asks about them before it closes a month or imports history.
  - apiGroups: [queueledger.io]
    resources: [closes, imports]
    verbs: [create]
  # For `queueledger imports void`.
  - apiGroups: [queueledger.io]
    resources: [imports]
    verbs: [delete]
