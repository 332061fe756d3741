# What the service needs for accounting. See ../bindings.yaml for who gets which.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: queueledger-collector
rules:
  - apiGroups: [""]
    resources: [pods, namespaces]
    verbs: [list, watch]
  # Its UID tells this cluster from another of the same name.
  - apiGroups: [""]
    resources: [namespaces]
    resourceNames: [kube-system]
    verbs: [get]
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get, list, watch]
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaims, resourceslices]
    verbs: [list, watch]
  - apiGroups: [scheduling.volcano.sh]
    resources: [queues]
    verbs: [get, list, watch]
  - apiGroups: [scheduling.volcano.sh]
    resources: [namespacequeues, podgroups]
    verbs: [list, watch]
  - apiGroups: [queueledger.io]
    resources: [ratecards, budgets, adjustments]
    verbs: [list, watch]
  - apiGroups: [apiextensions.k8s.io]
    resources: [customresourcedefinitions]
    verbs: [get]
  # An annotation that names an author is read only if the policy that guards it is installed.
  - apiGroups: [admissionregistration.k8s.io]
    resources: [validatingadmissionpolicies, validatingadmissionpolicybindings]
    resourceNames:
      - queueledger-changed-by
      - queueledger-deleted-by
      - queueledger-namespace-changed-by
      - queueledger-submitted-by
    verbs: [get]
  # The metadata of pods' controllers, to find the workload at the top and who submitted it.
  - {verbs: [get], apiGroups: [""], resources: [pods]}
  - {verbs: [get], apiGroups: [apps], resources: [daemonsets, deployments, replicasets, statefulsets]}
  - {verbs: [get], apiGroups: [argoproj.io], resources: [cronworkflows, workflows]}
  - {verbs: [get], apiGroups: [batch, batch.volcano.sh], resources: [cronjobs, jobs]}
  - {verbs: [get], apiGroups: [flow.volcano.sh], resources: [jobflows]}
  - {verbs: [get], apiGroups: [jobset.x-k8s.io], resources: [jobsets]}
  - verbs: [get]
    apiGroups: [kubeflow.org]
    resources: [jaxjobs, mpijobs, paddlejobs, pytorchjobs, tfjobs, xgboostjobs]
  - {verbs: [get], apiGroups: [leaderworkerset.x-k8s.io], resources: [leaderworkersets]}
  - {verbs: [get], apiGroups: [ray.io], resources: [rayclusters, rayjobs, rayservices]}
  - {verbs: [get], apiGroups: [serving.knative.dev], resources: [configurations, revisions, services]}
  - verbs: [get]
    apiGroups: [sparkoperator.k8s.io]
    resources: [scheduledsparkapplications, sparkapplications]
  - {verbs: [get], apiGroups: [trainer.kubeflow.org], resources: [trainjobs]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: queueledger-numbers
rules:
  - apiGroups: [queueledger.io]
    resources: [namespaceusages]
    verbs: [list, create, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: queueledger-api
rules:
  - apiGroups: [authentication.k8s.io]
    resources: [tokenreviews]
    verbs: [create]
  - apiGroups: [authorization.k8s.io]
    resources: [subjectaccessreviews]
    verbs: [create]
  # A Login counts only if its policy is in force, which a dry run shows. Expired ones are
  # deleted, and the policy lets only those with `deletecollection` delete another user's.
  - apiGroups: [queueledger.io]
    resources: [logins]
    verbs: [get, list, create, delete, deletecollection]
  - apiGroups: [admissionregistration.k8s.io]
    resources: [validatingadmissionpolicies, validatingadmissionpolicybindings]
    resourceNames: [queueledger-logins]
    verbs: [get]
  - apiGroups: [""]
    resources: [namespaces]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [volcano-scheduler-configmap]
    verbs: [get]
  - apiGroups: [scheduling.k8s.io]
    resources: [priorityclasses]
    verbs: [list]
  # For `pending` and `why`: the Nodes' free room, and a waiting pod's scheduling gates.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list, watch]
  - apiGroups: [queueledger.io]
    resources: [budgets, queuetrees]
    verbs: [list]
  - apiGroups: [scheduling.volcano.sh]
    resources: [queues]
    verbs: [list]
