# What the admission role, and the reconciler for its queue trees, need. Bind both to a reconciler.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: queueledger-queue-reader
rules:
  - apiGroups: [scheduling.volcano.sh]
    resources: [namespacequeues, queues, podgroups]
    verbs: [get, list, watch]
  - apiGroups: [batch.volcano.sh]
    resources: [jobs]
    verbs: [get, list, watch]
  - apiGroups: [batch.volcano.sh]
    resources: [cronjobs]
    verbs: [list]
  # Listed only to tell whether a queue whose PodGroups are all Completed has drained.
  - {verbs: [list], apiGroups: [""], resources: [pods]}
  - {verbs: [list], apiGroups: [batch], resources: [jobs]}
  - apiGroups: [queueledger.io]
    resources: [queuetrees, queuegrants, ratecards]
    verbs: [get, list, watch]
  - apiGroups: [queueledger.io]
    resources: [budgets, budgetblocks]
    verbs: [get, list, watch]
  - apiGroups: [apiextensions.k8s.io]
    resources: [customresourcedefinitions]
    verbs: [get, list, watch]
  - apiGroups: [""]
    resources: [namespaces]
    verbs: [get, list, watch]
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [volcano-scheduler-configmap]
    verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: queueledger-queue-writer
rules:
  # A guarantee is granted only if the Nodes have room for it.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get, list, watch]
  - apiGroups: [scheduling.volcano.sh]
    resources: [queues]
    verbs: [create, update, delete]
  - apiGroups: [scheduling.volcano.sh]
    resources: [namespacequeues]
    verbs: [patch, update]
  - apiGroups: [scheduling.volcano.sh]
    resources: [namespacequeues/status]
    verbs: [update]
  # Used only for dry runs, which check that a sealed Queue refuses workloads.
  - apiGroups: [scheduling.volcano.sh]
    resources: [podgroups]
    verbs: [create]
  - apiGroups: [queueledger.io]
    resources: [queuetrees, queuegrants]
    verbs: [create, update, delete]
  - apiGroups: [queueledger.io]
    resources: [budgets/status]
    verbs: [update]
  - apiGroups: [queueledger.io]
    resources: [budgetblocks]
    verbs: [create, patch, delete]
  - apiGroups: [admissionregistration.k8s.io]
    resources: [validatingadmissionpolicies]
    resourceNames: [queueledger-sealed]
    verbs: [get, list, watch, create, patch]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
