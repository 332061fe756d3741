apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: namespaceusages.queueledger.io
spec:
  group: queueledger.io
  scope: Namespaced
  names:
    kind: NamespaceUsage
    listKind: NamespaceUsageList
    plural: namespaceusages
    singular: namespaceusage
    shortNames: [nsusage]
  versions:
    - name: v1alpha1
      served: true
      storage: true
      additionalPrinterColumns:
        - {name: Tenant, type: string, jsonPath: .status.tenant}
        - {name: Pending, type: integer, jsonPath: .status.pending}
        - {name: Running, type: integer, jsonPath: .status.running}
        - {name: Cost, type: string, jsonPath: .status.usage.cost}
        - {name: Currency, type: string, jsonPath: .status.usage.currency}
        - {name: Budget, type: string, jsonPath: .status.budget}
        - {name: Through, type: string, jsonPath: .status.usage.through}
      schema:
        openAPIV3Schema:
          description: What a namespace holds and has used, by queue. queueledger writes one, named current.
          type: object
          properties:
            apiVersion: {type: string}
            kind: {type: string}
            metadata: {type: object}
            status:
              type: object
              x-kubernetes-map-type: atomic
              properties:
                tenant: {type: string, description: Who is billed for this namespace.}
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
                budget: {type: string, description: The most severe state of any Budget in budgets.}
                budgets:
                  description: The Budgets of the namespace's tenant and queues. A shared Queue's Budget shows only its state.
                  type: array
                  items:
                    type: object
                    required: [name, state]
                    properties:
                      name: {type: string}
                      tenant: {type: string}
                      queue: {type: string}
                      period: {type: string}
                      action: {type: string}
                      state: {type: string}
                      from: {type: string, format: date-time}
                      to: {type: string, format: date-time}
                      through: {type: string, format: date-time}
                      usedPercent: {type: integer}
                      forecastPercent: {type: integer}
                      exhaustedAt: {type: string, format: date-time}
                      limits:
                        type: array
                        items:
                          type: object
                          properties:
                            name: {type: string}
                            unit: {type: string}
                            limit: {type: string}
                            spent: {type: string}
                            forecast: {type: string}
                            exhaustedAt: {type: string, format: date-time}
                warnings: {type: array, items: {type: string}, description: "What the figures sum or leave out, and why."}
                omittedQueues: {type: integer, description: Queues that count in the totals but do not fit in queues.}
                queues:
                  description: The same figures for each queue that the namespace uses.
                  type: array
                  items:
                    type: object
                    required: [name]
                    properties:
                      name: {type: string, description: "A cluster Queue, or <namespace>/<name>."}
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
