# Kubernetes merges these into the built-in roles. No status is writable.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: queueledger-view
  labels:
    rbac.authorization.k8s.io/aggregate-to-view: "true"
rules:
  - apiGroups: [scheduling.volcano.sh]
    resources: [namespacequeues, podgroups]
    verbs: [get, list, watch]
  - apiGroups: [batch.volcano.sh]
    resources: [jobs, cronjobs]
    verbs: [get, list, watch]
  - apiGroups: [flow.volcano.sh]
    resources: [jobflows, jobtemplates]
    verbs: [get, list, watch]
  - apiGroups: [queueledger.io]
    resources: [namespaceusages]
    verbs: [get, list, watch]
  - apiGroups: [""]
    resources: [events]
    verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: queueledger-edit
  labels:
    rbac.authorization.k8s.io/aggregate-to-edit: "true"
rules:
  - apiGroups: [scheduling.volcano.sh]
    resources: [namespacequeues, podgroups]
    verbs: [get, list, watch, create, update, patch, delete, deletecollection]
  - apiGroups: [batch.volcano.sh]
    resources: [jobs, cronjobs]
    verbs: [get, list, watch, create, update, patch, delete, deletecollection]
  - apiGroups: [flow.volcano.sh]
    resources: [jobflows, jobtemplates]
    verbs: [get, list, watch, create, update, patch, delete, deletecollection]
  - apiGroups: [queueledger.io]
    resources: [namespaceusages]
    verbs: [get, list, watch]
  - apiGroups: [""]
    resources: [events]
    verbs: [get, list, watch]
