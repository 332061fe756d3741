# Anyone may ask. What the API then shows depends on the asker's other roles.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: queueledger-login
  annotations:
    # Where clients find the API.
    queueledger.io/service: queueledger-system/https:queueledger-api:443
rules:
  - apiGroups: [queueledger.io]
    resources: [logins]
    verbs: [create, delete]
  - apiGroups: [rbac.authorization.k8s.io]
    resources: [clusterroles]
    resourceNames: [queueledger-login]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: queueledger-login
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: queueledger-login}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: "system:authenticated"}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: queueledger-proxy
  namespace: queueledger-system
rules:
  - apiGroups: [""]
    resources: [services/proxy]
    resourceNames: ["https:queueledger-api:443"]
    verbs: [get, create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: queueledger-proxy
  namespace: queueledger-system
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: queueledger-proxy}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: "system:authenticated"}
