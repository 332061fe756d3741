# These keep the annotations that `history` reads true, even while the service is down. A write that
# leaves changed-by as it was is allowed: `history` then names nobody.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: queueledger-changed-by
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [scheduling.volcano.sh]
        apiVersions: [v1beta1]
        resources: [namespacequeues]
        operations: [CREATE, UPDATE]
  matchConditions:
    - name: sets-it
      expression: >-
        !(object.metadata.?annotations[?'queueledger.io/changed-by'].orValue('') in ['',
        oldObject == null ? '' : oldObject.metadata.?annotations[?'queueledger.io/changed-by'].orValue('')])
  validations:
    - expression: >-
        object.metadata.annotations['queueledger.io/changed-by'] == request.userInfo.username + '@' +
        (oldObject == null ? '0' : oldObject.metadata.resourceVersion)
      reason: Forbidden
      message: queueledger sets the annotation queueledger.io/changed-by; leave it out
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: queueledger-changed-by
spec:
  policyName: queueledger-changed-by
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: queueledger-deleted-by
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [scheduling.volcano.sh]
        apiVersions: [v1beta1]
        resources: [namespacequeues]
        operations: [CREATE, UPDATE, DELETE]
      - apiGroups: [queueledger.io]
        apiVersions: [v1alpha1]
        resources: [ratecards, budgets, adjustments]
        operations: [CREATE, UPDATE, DELETE]
  matchConditions:
    - name: has-it
      expression: >-
        (object == null ? oldObject : object)
        .metadata.?annotations[?'queueledger.io/deleted-by'].orValue('') != ''
  variables:
    - name: was
      expression: >-
        oldObject == null ? '' : oldObject.metadata.?annotations[?'queueledger.io/deleted-by'].orValue('')
    - name: isDeleted
      expression: oldObject != null && has(oldObject.metadata.deletionTimestamp)
  validations:
    - expression: >-
        object == null || object.metadata.annotations['queueledger.io/deleted-by'] == variables.was ||
        !variables.isDeleted &&
        authorizer.group('queueledger.io').resource('deletionmarks').check('create').allowed()
      reason: Forbidden
      message: queueledger sets the annotation queueledger.io/deleted-by; leave it out
    # A refused deletion leaves its mark, which must not be taken for another user's. A namespace's
    # deletion is never held up, so `history` ignores the marks in a terminating namespace.
    - expression: >-
        object != null || variables.was == request.userInfo.username || variables.isDeleted ||
        request.?dryRun.orValue(false) ||
        has(oldObject.metadata.namespace) && has(namespaceObject.metadata.deletionTimestamp)
      reason: Forbidden
      messageExpression: >-
        'an unfinished deletion by ' + variables.was + ' has marked this object; try again, or ' +
        'remove the annotation queueledger.io/deleted-by first'
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: queueledger-deleted-by
spec:
  policyName: queueledger-deleted-by
  validationActions: [Deny]
