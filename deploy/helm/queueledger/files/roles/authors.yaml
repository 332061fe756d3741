# Admission writes the name of the user who deletes an object on that object, just before it goes.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: queueledger-deletion-marker
rules:
  - apiGroups: [scheduling.volcano.sh]
    resources: [namespacequeues]
    verbs: [get, patch]
  - apiGroups: [queueledger.io]
    resources: [ratecards, budgets, adjustments]
    verbs: [get, patch]
  # No such objects exist: the policy queueledger-deleted-by asks about them.
  - apiGroups: [queueledger.io]
    resources: [deletionmarks]
    verbs: [create]
