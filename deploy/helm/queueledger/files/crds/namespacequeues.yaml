# The spec is that of Volcano's accepted design, so manifests carry over when Volcano ships it.
# `status.mirror` distinguishes this CRD from Volcano's.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: namespacequeues.scheduling.volcano.sh
spec:
  group: scheduling.volcano.sh
  scope: Namespaced
  names:
    kind: NamespaceQueue
    listKind: NamespaceQueueList
    plural: namespacequeues
    singular: namespacequeue
    shortNames: [nq]
  versions:
    - name: v1beta1
      served: true
      storage: true
      subresources:
        status: {}
      additionalPrinterColumns:
        - {name: Parent, type: string, jsonPath: .spec.parent}
        - {name: State, type: string, jsonPath: .status.state}
        - {name: Status, type: string, jsonPath: '.status.conditions[?(@.type=="Ready")].reason'}
        - {name: Pending, type: integer, jsonPath: .status.pending}
        - {name: Running, type: integer, jsonPath: .status.running}
        - {name: Cost, type: string, jsonPath: .status.usage.cost, priority: 1}
        - {name: Mirror, type: string, jsonPath: .status.mirror, priority: 1}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
      schema:
        openAPIV3Schema:
          description: A Volcano queue that a tenant manages in its own namespace. Workloads refer to it as namespace/<name>.
          type: object
          properties:
            apiVersion: {type: string}
            kind: {type: string}
            metadata: {type: object}
            spec:
              type: object
              default: {}
              properties:
                parent:
                  description: cluster/<Queue>, or the name of a NamespaceQueue in this namespace.
                  type: string
                  default: cluster/default
                  maxLength: 261
                  pattern: '^(cluster/)?[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$'
                capability:
                  description: The most that this queue may hold. Resources that are not listed are limited only by its ancestors.
                  type: object
                  maxProperties: 32
                  additionalProperties:
                    x-kubernetes-int-or-string: true
                    anyOf: [{type: integer}, {type: string}]
                    pattern: '^\+?([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]+)?$'
                deserved:
                  description: This queue's share of its parent, which it may reclaim from queues that borrowed it.
                  type: object
                  maxProperties: 32
                  additionalProperties:
                    x-kubernetes-int-or-string: true
                    anyOf: [{type: integer}, {type: string}]
                    pattern: '^\+?([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]+)?$'
                guarantee:
                  type: object
                  properties:
                    resource:
                      description: Resources that are kept free for this queue even while it is idle.
                      type: object
                      maxProperties: 32
                      additionalProperties:
                        x-kubernetes-int-or-string: true
                        anyOf: [{type: integer}, {type: string}]
                        pattern: '^\+?([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]+)?$'
                priority:
                  description: The queue's priority, capped at the cluster Queue's. Defaults to the parent's.
                  type: integer
                  format: int32
                  minimum: 0
                reclaimable:
                  description: Whether other queues can take back what this one borrows. False takes effect only under a cluster Queue that is not reclaimable.
                  type: boolean
                dequeueStrategy:
                  description: Volcano's dequeue strategy, passed on unchanged.
                  type: string
                  default: traverse
                  enum: [fifo, traverse]
                state:
                  description: Closed refuses new workloads and lets the present ones finish.
                  type: string
                  default: Open
                  enum: [Open, Closed]
            status:
              type: object
              properties:
                state:
                  description: The queue's state. A closed queue is Closing until its workloads have finished.
                  type: string
                  enum: [Open, Closing, Closed, Unknown]
                mirror:
                  description: The cluster Queue that represents this queue to the scheduler. Use it where a label names the queue.
                  type: string
                granted:
                  description: The limits that are in force. They differ from the spec while an edit does not fit under the parent.
                  type: object
                  x-kubernetes-map-type: atomic
                  properties:
                    parent: {type: string}
                    capability:
                      description: The granted capability.
                      type: object
                      additionalProperties:
                        x-kubernetes-int-or-string: true
                        anyOf: [{type: integer}, {type: string}]
                    deserved:
                      description: The granted share.
                      type: object
                      additionalProperties:
                        x-kubernetes-int-or-string: true
                        anyOf: [{type: integer}, {type: string}]
                    guarantee:
                      description: The granted guarantee.
                      type: object
                      additionalProperties:
                        x-kubernetes-int-or-string: true
                        anyOf: [{type: integer}, {type: string}]
                    priority: {type: integer, format: int32}
                    reclaimable: {type: boolean}
                conditions:
                  description: Authorized, Ready and LimitsEnforced.
                  type: array
                  x-kubernetes-list-type: map
                  x-kubernetes-list-map-keys: [type]
                  items:
                    type: object
                    required: [type, status, reason, message, lastTransitionTime]
                    properties:
                      type: {type: string}
                      status: {type: string, enum: ["True", "False", Unknown]}
                      reason: {type: string}
                      message: {type: string}
                      observedGeneration: {type: integer, format: int64, minimum: 0}
                      lastTransitionTime: {type: string, format: date-time}
                pending: {type: integer, format: int32, minimum: 0, description: PodGroups waiting to be admitted.}
                inqueue: {type: integer, format: int32, minimum: 0, description: PodGroups admitted and waiting for nodes.}
                running: {type: integer, format: int32, minimum: 0, description: PodGroups running.}
                completed: {type: integer, format: int32, minimum: 0, description: PodGroups that have finished.}
                unknown: {type: integer, format: int32, minimum: 0, description: PodGroups in no known phase.}
                allocated:
                  description: The resources that bound pods hold now.
                  type: object
                  x-kubernetes-map-type: atomic
                  additionalProperties:
                    x-kubernetes-int-or-string: true
                    anyOf: [{type: integer}, {type: string}]
                usage:
                  description: This month's usage and cost, as of the last refresh.
                  type: object
                  x-kubernetes-map-type: atomic
                  properties:
                    from: {type: string, format: date-time}
                    through: {type: string, format: date-time}
                    hours:
                      description: Resource-hours, as decimals; GiB-hours for bytes.
                      type: object
                      additionalProperties: {type: string}
                    cost: {type: string, description: The cost as a decimal number.}
                    unpriced: {type: array, items: {type: string}, description: Resources with usage that has no rate.}
                    currency: {type: string}
