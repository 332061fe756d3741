apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: budgets.queueledger.io
spec:
  group: queueledger.io
  scope: Cluster
  names:
    kind: Budget
    listKind: BudgetList
    plural: budgets
    singular: budget
  versions:
    - name: v1alpha1
      served: true
      storage: true
      subresources: {status: {}}
      additionalPrinterColumns:
        - {name: Tenant, type: string, jsonPath: .spec.tenant}
        - {name: Queue, type: string, jsonPath: .spec.queue}
        - {name: Period, type: string, jsonPath: .spec.period}
        - {name: Action, type: string, jsonPath: .spec.action}
        - {name: State, type: string, jsonPath: .status.state}
        - {name: Used%, type: integer, jsonPath: .status.usedPercent}
        - {name: Forecast%, type: integer, jsonPath: .status.forecastPercent}
        - {name: Exhausted At, type: string, jsonPath: .status.exhaustedAt}
        - {name: Through, type: string, jsonPath: .status.through, priority: 1}
      schema:
        openAPIV3Schema:
          description: Limits on what a tenant or a queue spends in this cluster in each period.
          type: object
          required: [spec]
          properties:
            apiVersion: {type: string}
            kind: {type: string}
            metadata: {type: object}
            spec:
              type: object
              required: [limits]
              x-kubernetes-validations:
                - rule: has(self.tenant) != has(self.queue)
                  message: name either a tenant or a queue
                - rule: has(self.tenant) == has(oldSelf.tenant)
                  message: the tenant or queue cannot change; create another Budget
              properties:
                tenant:
                  description: A value of the label queueledger.io/tenant, or an unlabelled namespace.
                  type: string
                  maxLength: 63
                  pattern: '^[A-Za-z0-9]([A-Za-z0-9._-]*[A-Za-z0-9])?$'
                  x-kubernetes-validations:
                    - {rule: self == oldSelf, message: it cannot change; create another Budget}
                queue:
                  description: A cluster Queue or <namespace>/<name>, with all the queues below it.
                  type: string
                  maxLength: 317
                  pattern: '^([a-z0-9-]+/)?[a-z0-9][a-z0-9.-]*$'
                  x-kubernetes-validations:
                    - {rule: self == oldSelf, message: it cannot change; create another Budget}
                    - rule: "!self.matches('^(namespace/|cluster/|nqp?[.])')"
                      message: write a cluster Queue's bare name, or <namespace>/<name>
                period:
                  description: A calendar period in the service's time zone. Weeks begin on Monday.
                  type: string
                  enum: [Day, Week, Month, Quarter, Year]
                  default: Month
                limits:
                  description: The Budget is exhausted as soon as one of these limits is reached.
                  type: object
                  minProperties: 1
                  properties:
                    hours:
                      description: Allocated resource-hours by resource; GiB-hours for bytes.
                      type: object
                      minProperties: 1
                      maxProperties: 32
                      additionalProperties:
                        x-kubernetes-int-or-string: true
                        anyOf: [{type: integer}, {type: string}]
                        minimum: 1
                        pattern: '^([1-9][0-9]{0,14}(\.[0-9]{1,9})?|0\.[0-9]{0,7}[1-9]0?)$'
                    cost:
                      description: The cost limit, in the RateCards' currency.
                      x-kubernetes-int-or-string: true
                      anyOf: [{type: integer}, {type: string}]
                      minimum: 1
                      pattern: '^([1-9][0-9]{0,14}(\.[0-9]{1,9})?|0\.[0-9]{0,7}[1-9]0?)$'
                thresholds:
                  description: Percentages of a limit at which to alert. With Block, 100 always alerts.
                  type: array
                  maxItems: 20
                  x-kubernetes-list-type: set
                  items: {type: integer, minimum: 1, maximum: 1000}
                  default: [80, 100]
                action:
                  description: Once a limit is reached, Block refuses a tenant's new workloads, or those in a queue's NamespaceQueues.
                  type: string
                  enum: [Warn, Block]
                  default: Warn
            status:
              type: object
              required: [state]
              properties:
                observedGeneration: {type: integer, format: int64}
                state: {type: string, enum: [OK, Unknown, Warning, Exhausted, Blocking]}
                from: {type: string, format: date-time}
                to: {type: string, format: date-time}
                through: {type: string, format: date-time, description: The time up to which the figures are measured.}
                usedPercent: {type: integer, description: The percentage spent of the most-used limit.}
                forecastPercent:
                  description: The percentage at the end of the period, if the current allocation does not change.
                  type: integer
                exhaustedAt:
                  description: When a limit was reached, or is forecast to be reached.
                  type: string
                  format: date-time
                limits:
                  type: array
                  items:
                    type: object
                    properties:
                      name: {type: string, description: "A resource, or cost."}
                      unit: {type: string}
                      limit: {type: string}
                      spent: {type: string}
                      forecast: {type: string}
                      exhaustedAt: {type: string, format: date-time}
                unpriced:
                  description: Resources that have no rate, and so are not included in the cost.
                  type: array
                  items: {type: string}
                alertKey: {type: string, description: Identifies the period that the alerts belong to.}
                alerts:
                  description: The thresholds reached in this period, and when.
                  type: array
                  items:
                    type: object
                    required: [threshold, at]
                    properties:
                      threshold: {type: integer}
                      at: {type: string, format: date-time}
                      blocking: {type: boolean, description: Whether the alert announced a block.}
                outbox:
                  description: The alerts that have yet to reach all of their destinations.
                  type: array
                  items:
                    type: object
                    required: [id, threshold, tenant, message, details, raisedAt]
                    properties:
                      id: {type: string}
                      threshold: {type: integer}
                      tenant: {type: string}
                      message: {type: string}
                      details: {type: string}
                      raisedAt: {type: string, format: date-time}
                      done:
                        description: The receivers that have had it, or were given up on.
                        type: array
                        items: {type: string}
                namespaces:
                  description: For a queue, the namespaces whose readers are shown this Budget.
                  type: array
                  items:
                    type: object
                    required: [name, uid, tenant]
                    properties:
                      name: {type: string}
                      uid: {type: string}
                      tenant: {type: string}
                conditions:
                  description: Ready, ThresholdReached, Exhausted and Blocking.
                  type: array
                  x-kubernetes-list-type: map
                  x-kubernetes-list-map-keys: [type]
                  items:
                    type: object
                    required: [type, status, reason, lastTransitionTime]
                    properties:
                      type: {type: string}
                      status: {type: string, enum: ["True", "False", Unknown]}
                      reason: {type: string}
                      message: {type: string}
                      observedGeneration: {type: integer, format: int64}
                      lastTransitionTime: {type: string, format: date-time}
