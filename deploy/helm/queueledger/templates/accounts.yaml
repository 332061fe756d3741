{{- $bindings := .Files.Get "files/bindings.yaml" | fromYaml }}
{{- range $name, $workload := include "queueledger.workloads" . | fromYaml }}
{{- $subjects := list (dict "kind" "ServiceAccount" "namespace" $.Release.Namespace "name" $name) }}
{{- $clusterRoles := list }}
{{- $leases := list }}
{{- range $workload.roles }}
  {{- $clusterRoles = concat $clusterRoles (get $bindings .) }}
  {{- if has . (list "collector" "reconciler") }}
    {{- $leases = append $leases (print "queueledger-" .) }}
  {{- end }}
  {{- if eq . "collector" }}
    {{- $leases = append $leases "queueledger-witness" }}
  {{- end }}
{{- end }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "queueledger.metadata" (list $ $name) | nindent 2 }}
{{- range uniq $clusterRoles }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $name }}:{{ . }}
  labels:
    {{- include "queueledger.labels" $ | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ . }}}
subjects: {{ toJson $subjects }}
{{- end }}
{{- if $leases }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "queueledger.metadata" (list $ $name) | nindent 2 }}
rules:
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: {{ toJson $leases }}
    verbs: [get, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "queueledger.metadata" (list $ $name) | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects: {{ toJson $subjects }}
{{- end }}
{{- end }}
