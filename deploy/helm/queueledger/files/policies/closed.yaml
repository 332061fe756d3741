# Stands in for the webhook while that is down. It is evaluated for each NamespaceQueue of the
# workload's namespace, and fails open: the API server can be slow to find a parameter's kind.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: queueledger-closed
spec:
  failurePolicy: Ignore
  paramKind: {apiVersion: scheduling.volcano.sh/v1beta1, kind: NamespaceQueue}
  matchConstraints:
    resourceRules:
      - apiGroups: [scheduling.volcano.sh]
        apiVersions: [v1beta1]
        resources: [podgroups]
        operations: [CREATE]
      - apiGroups: [batch.volcano.sh]
        apiVersions: [v1alpha1]
        resources: [jobs]
        operations: [CREATE]
  matchConditions:
    - name: names-its-mirror
      expression: object.?spec.?queue.orValue('') == params.?status.?mirror.orValue('/')
  variables:
    - name: continuesAJob
      expression: >-
        request.kind.kind == 'PodGroup' &&
        object.metadata.?ownerReferences.orValue([]).exists(owner,
        owner.apiVersion == 'batch.volcano.sh/v1alpha1' && owner.kind == 'Job' &&
        object.metadata.name == owner.name + '-' + owner.uid) &&
        authorizer.group('batch.volcano.sh').resource('jobs')
        .subresource('status').check('update').allowed()
    - name: subject
      expression: "'NamespaceQueue ' + request.namespace + '/' + params.metadata.name"
  validations:
    - expression: >-
        params.spec.?state.orValue('') != 'Closed' && !has(params.metadata.deletionTimestamp) ||
        variables.continuesAJob
      reason: Forbidden
      messageExpression: variables.subject + ' is closed and takes no new workloads'
    - expression: >-
        !params.status.?conditions.orValue([])
        .exists(each, each.type == 'Authorized' && each.status == 'False') ||
        variables.continuesAJob
      reason: Forbidden
      messageExpression: >-
        variables.subject + ' is not ready: its namespace is not allowed under its cluster Queue'
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: queueledger-closed
spec:
  policyName: queueledger-closed
  validationActions: [Deny]
  paramRef:
    selector: {}
    parameterNotFoundAction: Allow
