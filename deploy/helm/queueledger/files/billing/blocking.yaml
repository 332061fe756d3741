# Refuses the new work of a tenant whose Budget blocks, on any Queue. It is a policy because a
# webhook cannot be limited to those tenants, and would delay everyone's workloads while it is down.
# Unless a Budget blocks, the parameter does not exist and nothing here is evaluated.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: queueledger-budgets
spec:
  failurePolicy: Ignore
  paramKind: {apiVersion: queueledger.io/v1alpha1, kind: BudgetBlock}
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
      - apiGroups: ["", apps, batch]
        apiVersions: [v1]
        resources: [pods, daemonsets, deployments, replicasets, statefulsets, jobs]
        operations: [CREATE]
  variables:
    - name: label
      expression: >-
        has(namespaceObject.metadata.labels) &&
        'queueledger.io/tenant' in namespaceObject.metadata.labels ?
        namespaceObject.metadata.labels['queueledger.io/tenant'] : ''
    - name: tenant
      expression: "variables.label == '' ? request.namespace : variables.label"
    # A policy has no clock, but the API server has just set the object's creationTimestamp.
    - name: isBlocked
      expression: >-
        has(params.spec.tenants) && variables.tenant in params.spec.tenants &&
        timestamp(object.metadata.creationTimestamp) <
        timestamp(params.spec.tenants[variables.tenant].until)
    - name: controllers
      expression: >-
        object.metadata.?ownerReferences.orValue([]).filter(owner, owner.?controller.orValue(false))
    # Volcano makes the PodGroup later, for an owner that this policy has already admitted.
    - name: continuesItsOwner
      expression: >-
        variables.controllers.exists(owner, owner.apiVersion == 'batch.volcano.sh/v1alpha1' ?
        object.metadata.name == owner.name + '-' + owner.uid :
        owner.apiVersion in ['apps/v1', 'batch/v1'] || owner.apiVersion == 'v1' && owner.kind == 'Pod')
        && authorizer.group('batch.volcano.sh').resource('jobs')
        .subresource('status').check('update').allowed()
    - name: pod
      expression: "request.kind.kind == 'Pod' ? dyn(object) : object.spec.template"
    # A pod that names a PodGroup is checked through that, and a controller's through the controller.
    - name: startsPods
      expression: >-
        variables.controllers.all(owner, owner.kind == 'CronJob') &&
        variables.pod.?metadata.?annotations[?'scheduling.k8s.io/group-name'].orValue('') == '' &&
        (variables.pod.spec.?schedulerName.orValue('').startsWith('volcano') ||
        variables.pod.?metadata.?annotations[?'scheduling.volcano.sh/queue-name'].hasValue())
    - name: isNewWork
      expression: >-
        request.kind.kind == 'PodGroup' ? !variables.continuesItsOwner :
        request.kind.group == 'batch.volcano.sh' || variables.startsPods
  validations:
    - expression: "!variables.isBlocked || !variables.isNewWork"
      reason: Forbidden
      messageExpression: string(params.spec.tenants[variables.tenant].message)
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: queueledger-budgets
spec:
  policyName: queueledger-budgets
  validationActions: [Deny]
  paramRef:
    name: current
    parameterNotFoundAction: Allow
