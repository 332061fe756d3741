# The author annotation must name the user who wrote the spec, even while the service is down.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: queueledger-authors
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [queueledger.io]
        apiVersions: [v1alpha1]
        resources: [ratecards, budgets, adjustments]
        operations: [CREATE, UPDATE]
  variables:
    - name: author
      expression: object.metadata.?annotations[?'queueledger.io/author'].orValue('')
    - name: writesSpec
      expression: request.operation == 'CREATE' || object.spec != oldObject.spec
  validations:
    - expression: >-
        !variables.writesSpec || variables.author == request.userInfo.username ||
        (variables.author == '' && request.kind.kind != 'Adjustment')
      reason: Forbidden
      messageExpression: >-
        'the annotation queueledger.io/author must be ' + request.userInfo.username +
        '; set it yourself while queueledger is not running'
    - expression: >-
        variables.writesSpec ||
        variables.author == oldObject.metadata.?annotations[?'queueledger.io/author'].orValue('')
      reason: Forbidden
      message: the annotation queueledger.io/author cannot change
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: queueledger-authors
spec:
  policyName: queueledger-authors
  validationActions: [Deny]
