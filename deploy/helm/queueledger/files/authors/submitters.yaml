# These give `usage --by user` its names. The annotation's value is "<kind> <time> <user>", and means
# something only on an object of that kind that was created within 120 seconds of that time. So the
# copies that controllers and users make are harmless, and nothing has to refuse them.
#
# The kinds are those that the collector reads on its way up a chain of owners.
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: submitters.queueledger.io
webhooks:
  # Both fail open: while the service is down, the user is unknown. They run in this order.
  - name: keep-submitter.queueledger.io
    admissionReviewVersions: [v1]
    sideEffects: None
    failurePolicy: Ignore
    timeoutSeconds: 2
    clientConfig:
      service: {name: queueledger-admission, namespace: queueledger-system, path: /keep-submitter}
    namespaceSelector: &optedIn
      matchLabels:
        queueledger.io/record-users: "true"
    rules: &workloads
      - {operations: [CREATE, UPDATE], apiVersions: ["*"], apiGroups: [""], resources: [pods]}
      - operations: [CREATE, UPDATE]
        apiVersions: ["*"]
        apiGroups: [apps, argoproj.io, batch, batch.volcano.sh, flow.volcano.sh, jobset.x-k8s.io,
          kubeflow.org, leaderworkerset.x-k8s.io, ray.io, scheduling.volcano.sh, serving.knative.dev,
          sparkoperator.k8s.io, trainer.kubeflow.org]
        resources: [configurations, cronjobs, cronworkflows, daemonsets, deployments, jaxjobs,
          jobflows, jobs, jobsets, leaderworkersets, mpijobs, paddlejobs, podgroups, pytorchjobs,
          rayclusters, rayjobs, rayservices, replicasets, revisions, scheduledsparkapplications,
          services, sparkapplications, statefulsets, tfjobs, trainjobs, workflows, xgboostjobs]
    matchConditions:
      - name: changes-it
        expression: >-
          [[object.metadata.?annotations[?'queueledger.io/submitted-by'].orValue(''), oldObject == null ? '' :
          oldObject.metadata.?annotations[?'queueledger.io/submitted-by'].orValue('')]].all(values,
          values[0] != values[1] && values.exists(value, value.startsWith(request.kind.kind + ' ')))
  - name: submitted-by.queueledger.io
    admissionReviewVersions: [v1]
    sideEffects: None
    failurePolicy: Ignore
    timeoutSeconds: 2
    clientConfig:
      service: {name: queueledger-admission, namespace: queueledger-system, path: /submitted-by}
    namespaceSelector: *optedIn
    rules: *workloads
    matchConditions:
      # Anyone can name any owner, so an object inherits its owner's user only if a controller made
      # it: a caller with rights over this kind in every namespace or over the owner's status, or
      # the owning pod itself, such as a Spark driver.
      - name: is-a-users-own
        expression: >-
          [object.metadata.?ownerReferences.orValue([]).filter(each, each.?controller.orValue(false))].all(owners,
          oldObject == null && size(owners) == 0 ||
          (oldObject == null ||
          owners.map(each, each.uid) != oldObject.metadata.?ownerReferences.orValue([])
          .filter(each, each.?controller.orValue(false)).map(each, each.uid) &&
          !object.metadata.?annotations[?'queueledger.io/submitted-by'].orValue('').startsWith(request.kind.kind + ' ')) &&
          !authorizer.group(request.resource.group).resource(request.resource.resource)
          .check(oldObject == null ? 'create' : 'patch').allowed() &&
          !owners.exists(owner,
          owner.uid in request.userInfo.?extra[?'authentication.kubernetes.io/pod-uid'].orValue([]) ||
          authorizer.group(owner.apiVersion.contains('/') ? owner.apiVersion.split('/')[0] : '')
          .resource(owner.kind.lowerAscii() + 's').subresource('status').namespace(request.namespace)
          .check('update').allowed()))
---
# It covers every namespace, and works while the service is down.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: queueledger-submitted-by
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {operations: [CREATE, UPDATE], apiVersions: ["*"], apiGroups: [""], resources: [pods, pods/status]}
      # A write to a built-in kind's status can change annotations too.
      - {operations: [UPDATE], apiVersions: ["*"], apiGroups: [apps, batch], resources: ["*/status"]}
      - operations: [CREATE, UPDATE]
        apiVersions: ["*"]
        apiGroups: [apps, argoproj.io, batch, batch.volcano.sh, flow.volcano.sh, jobset.x-k8s.io,
          kubeflow.org, leaderworkerset.x-k8s.io, ray.io, scheduling.volcano.sh, serving.knative.dev,
          sparkoperator.k8s.io, trainer.kubeflow.org]
        resources: [configurations, cronjobs, cronworkflows, daemonsets, deployments, jaxjobs,
          jobflows, jobs, jobsets, leaderworkersets, mpijobs, paddlejobs, podgroups, pytorchjobs,
          rayclusters, rayjobs, rayservices, replicasets, revisions, scheduledsparkapplications,
          services, sparkapplications, statefulsets, tfjobs, trainjobs, workflows, xgboostjobs]
  matchConditions:
    - name: changes-it-or-is-a-persons-change-of-owner
      expression: >-
        object.metadata.?annotations[?'queueledger.io/submitted-by'].orValue('') != (oldObject == null ? '' :
        oldObject.metadata.?annotations[?'queueledger.io/submitted-by'].orValue('')) ||
        !request.userInfo.username.startsWith('system:') && has(object.metadata.ownerReferences) &&
        (oldObject == null || object.metadata.?ownerReferences != oldObject.metadata.?ownerReferences)
  variables:
    - name: value
      expression: object.metadata.?annotations[?'queueledger.io/submitted-by'].orValue('')
    - name: was
      expression: >-
        oldObject == null ? '' : oldObject.metadata.?annotations[?'queueledger.io/submitted-by'].orValue('')
    - name: hadOne
      expression: variables.was.startsWith(request.kind.kind + ' ')
    # The same test as `SubmittedBy.read` in the collector.
    - name: counts
      expression: >-
        variables.value.startsWith(request.kind.kind + ' ') &&
        variables.value.matches('^[A-Za-z]+ [0-9]{1,12} (?s:.+)$') &&
        [int(variables.value.split(' ', 3)[1]) - int(timestamp(object.metadata.creationTimestamp))]
        .all(seconds, seconds >= -120 && seconds <= 120)
    - name: owners
      expression: object.metadata.?ownerReferences.orValue([]).filter(each, each.?controller.orValue(false))
    - name: changesOwner
      expression: >-
        variables.owners.map(each, each.uid) != (oldObject == null ? [] :
        oldObject.metadata.?ownerReferences.orValue([]).filter(each, each.?controller.orValue(false)).map(each, each.uid))
  validations:
    - expression: >-
        variables.value == variables.was || !variables.counts ||
        variables.value.split(' ', 3)[2] == request.userInfo.username &&
        (oldObject == null || variables.changesOwner && !variables.hadOne)
      reason: Forbidden
      message: queueledger sets the annotation queueledger.io/submitted-by; leave it out
    # While the webhooks are down, a person could otherwise pass an object off as a controller's, and
    # so as another user's. Service accounts are exempt, since refusing one could stop an operator.
    - expression: >-
        request.userInfo.username.startsWith('system:') || variables.counts || size(variables.owners) == 0 ||
        !(variables.changesOwner || variables.hadOne && variables.value != variables.was) ||
        namespaceObject.metadata.?labels[?'queueledger.io/record-users'].orValue('') != 'true' ||
        authorizer.group(request.resource.group).resource(request.resource.resource)
        .check(oldObject == null ? 'create' : 'patch').allowed() ||
        variables.owners.exists(owner,
        authorizer.group(owner.apiVersion.contains('/') ? owner.apiVersion.split('/')[0] : '')
        .resource(owner.kind.lowerAscii() + 's').subresource('status').namespace(request.namespace)
        .check('update').allowed())
      reason: Forbidden
      message: >-
        queueledger cannot record who gives this object its controller while its admission webhook is
        down; try again later, or leave out the controller's ownerReference
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: queueledger-submitted-by
spec:
  policyName: queueledger-submitted-by
  validationActions: [Deny]
