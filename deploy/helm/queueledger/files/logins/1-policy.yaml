# The API server's proxy does not say who is calling, so a Login does. This policy makes it true.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: queueledger-logins
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [queueledger.io]
        apiVersions: ["*"]
        resources: [logins]
        operations: [CREATE, DELETE]
  variables:
    - name: creates
      expression: request.operation == 'CREATE'
    - name: caller
      expression: dyn(request.userInfo)
    # Each user has 64 names, so nobody can fill etcd or take another's. See kube/logins.py.
    - name: hex
      expression: "'%x'.format([request.userInfo.username])"
    - name: ownNames
      expression: >-
        '^' + variables.hex.substring(size(variables.hex) > 240 ? size(variables.hex) - 240 : 0) +
        '-[0-7]{2}$'
  validations:
    - expression: >-
        !variables.creates || (
          object.spec.user.username == variables.caller.username &&
          object.spec.user.?uid.orValue('') == variables.caller.?uid.orValue('') &&
          object.spec.user.?extra.orValue({}) == variables.caller.?extra.orValue({}) &&
          object.spec.user.?groups.orValue([]).size() == variables.caller.?groups.orValue([]).size() &&
          sets.equivalent(object.spec.user.?groups.orValue([]), variables.caller.?groups.orValue([])))
      reason: Forbidden
      message: a Login must describe the user who creates it
    - expression: >-
        variables.creates ? object.metadata.name.matches(variables.ownNames) :
        oldObject.metadata.name.matches(variables.ownNames) ||
        authorizer.group('queueledger.io').resource('logins').check('deletecollection').allowed()
      reason: Forbidden
      message: that name is not one of this user's Logins
    # A few labels and annotations are allowed, since some clusters add them to every object.
    - expression: >-
        !variables.creates || (
          !has(object.metadata.finalizers) && !has(object.metadata.ownerReferences) &&
          [object.metadata.?labels.orValue({}), object.metadata.?annotations.orValue({})].all(
            given, size(given) <= 16 && given.all(key, size(given[key]) <= 1024)))
      reason: Forbidden
      message: a Login cannot have finalizers, owners or large metadata
    # The API server keeps any managedFields that a client sends, up to etcd's limit for an object.
    - expression: >-
        !variables.creates || dyn(object.metadata).?managedFields.orValue([]).size() <= 1 &&
        dyn(dyn(object.metadata).?managedFields.orValue([])).all(entry,
          entry.fieldsV1.all(top, top in ['f:metadata', 'f:spec']) &&
          (!('f:spec' in entry.fieldsV1) || size(entry.fieldsV1['f:spec']) == 0) &&
          [dyn('f:metadata' in entry.fieldsV1 ? entry.fieldsV1['f:metadata'] : dyn({}))]
          .all(metadata, metadata.all(part,
            part in ['f:labels', 'f:annotations'] && size(metadata[part]) <= 17 &&
            metadata[part].all(key, size(key) <= 320 && size(metadata[part][key]) == 0))))
      reason: Forbidden
      message: a Login cannot bring its own managedFields
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: queueledger-logins
spec:
  policyName: queueledger-logins
  validationActions: [Deny]
