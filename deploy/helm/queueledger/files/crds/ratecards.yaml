apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: ratecards.queueledger.io
spec:
  group: queueledger.io
  scope: Cluster
  names:
    kind: RateCard
    listKind: RateCardList
    plural: ratecards
    singular: ratecard
  versions:
    - name: v1alpha1
      served: true
      storage: true
      additionalPrinterColumns:
        - {name: Valid From, type: string, jsonPath: .spec.validFrom}
        - {name: Currency, type: string, jsonPath: .spec.currency}
        - {name: Author, type: string, jsonPath: '.metadata.annotations.queueledger\.io/author'}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
      schema:
        openAPIV3Schema:
          description: >-
            This cluster's prices from validFrom on. The latest card that has taken effect applies.
            Deleting a card ends it at that moment.
          type: object
          required: [spec]
          properties:
            apiVersion: {type: string}
            kind: {type: string}
            metadata: {type: object}
            spec:
              type: object
              required: [currency, validFrom, rates]
              x-kubernetes-validations:
                - rule: self == oldSelf
                  message: a RateCard cannot change; create a new card with a later validFrom
              properties:
                currency:
                  description: An ISO 4217 code, the same on every card.
                  type: string
                  maxLength: 3
                  x-kubernetes-validations:
                    - rule: self.matches(r'^[A-Z]{3}$')
                      message: >-
                        must be an ISO 4217 code, such as USD or EUR
                validFrom:
                  description: When the card takes effect, in whole seconds. It may be in the past.
                  type: string
                  format: date-time
                  maxLength: 25
                  x-kubernetes-validations:
                    - rule: self == timestamp(int(self))
                      message: >-
                        must be a time in whole seconds with its zone, such as 2026-03-01T00:00:00Z
                rates:
                  description: The most specific match wins. Usage with no rate is unpriced.
                  type: array
                  minItems: 1
                  maxItems: 2000
                  x-kubernetes-list-type: atomic
                  items:
                    type: object
                    required: [resource, perHour]
                    x-kubernetes-validations:
                      - rule: "!has(self.unit) || self.resource != '*'"
                        message: "the rate for * takes no unit: it is for 1, or for 1Gi of bytes"
                      - rule: self.basis == 'allocated' || self.nodeClass == ''
                        message: only allocated usage has a node class
                      - rule: "!has(self.subtree) || !self.subtree || self.queue != ''"
                        message: a rate with subtree needs a queue
                    properties:
                      resource:
                        description: >-
                          The resource's name, such as cpu or nvidia.com/mig-1g.10gb, or "*" for
                          whatever no other rate matches.
                        type: string
                        minLength: 1
                        maxLength: 317
                      perHour:
                        description: The price of one unit for one hour, as a quoted decimal.
                        type: string
                        maxLength: 31
                        x-kubernetes-validations:
                          - rule: self.matches(r'^[0-9]{1,15}(\.[0-9]{1,15})?$')
                            message: >-
                              must be a price such as "1.60": only digits, with a point before any decimals
                      unit:
                        description: >-
                          The quantity that costs perHour. By default 1, but a resource that is
                          counted in bytes needs one, such as 1Gi.
                        x-kubernetes-int-or-string: true
                        anyOf: [{type: integer}, {type: string}]
                        minimum: 1
                        maxLength: 32
                        x-kubernetes-validations:
                          - rule: >-
                              string(self).matches(r'^([1-9][0-9]{0,11}(\.[0-9]{1,9})?|0\.[0-9]{0,8}[1-9])([KMGTP]i|[mkMGTP])?$')
                            message: >-
                              must be a quantity above zero, such as 1024 or 1Gi
                      basis:
                        description: Reserved and guaranteed usage is billed only where a rate names it.
                        type: string
                        enum: [allocated, reserved, guaranteed]
                        default: allocated
                      nodeClass:
                        description: Apply the rate only on nodes of this class.
                        type: string
                        maxLength: 63
                        default: ""
                      queue:
                        description: Apply the rate only in this queue. A cluster Queue or <namespace>/<name>.
                        type: string
                        maxLength: 317
                        default: ""
                      # These have no defaults, which would change the specs of existing cards.
                      subtree:
                        description: Apply the rate in the queue's descendants too.
                        type: boolean
                      tenant:
                        description: Apply the rate only to this tenant's usage.
                        type: string
                        maxLength: 63
                sharing:
                  description: >-
                    The cluster's costs that its tenants share, each as a line on their statements.
                    With both idle and unavailable, a true-up makes the statements add up to the
                    cluster's cost.
                  type: object
                  properties:
                    idle:
                      description: Capacity that no pod held, at the general rates.
                      type: object
                      x-kubernetes-validations:
                        - rule: self.by != 'evenly' || !has(self.resource)
                          message: what is shared evenly takes no resource
                      properties:
                        by:
                          description: What each tenant's share is in proportion to.
                          type: string
                          enum: [allocation, guarantee, evenly]
                          default: allocation
                        resource:
                          description: Weigh the hours of this resource alone, instead of the value of all.
                          type: string
                          minLength: 1
                          maxLength: 317
                    unavailable:
                      description: Capacity on nodes that were not ready or cordoned, at the general rates.
                      type: object
                      x-kubernetes-validations:
                        - rule: self.by != 'evenly' || !has(self.resource)
                          message: what is shared evenly takes no resource
                      properties:
                        by:
                          description: What each tenant's share is in proportion to.
                          type: string
                          enum: [allocation, guarantee, evenly]
                          default: allocation
                        resource:
                          description: Weigh the hours of this resource alone, instead of the value of all.
                          type: string
                          minLength: 1
                          maxLength: 317
                    system:
                      description: The usage of these namespaces, which their own tenants then do not pay.
                      type: object
                      required: [namespaces]
                      x-kubernetes-validations:
                        - rule: self.by != 'evenly' || !has(self.resource)
                          message: what is shared evenly takes no resource
                      properties:
                        namespaces:
                          type: array
                          minItems: 1
                          maxItems: 200
                          x-kubernetes-list-type: set
                          items:
                            type: string
                            maxLength: 63
                            x-kubernetes-validations:
                              - rule: self.matches(r'^[a-z0-9]([-a-z0-9]*[a-z0-9])?$')
                                message: must be a namespace's name in full, without patterns
                        by:
                          description: What each tenant's share is in proportion to.
                          type: string
                          enum: [allocation, guarantee, evenly]
                          default: allocation
                        resource:
                          description: Weigh the hours of this resource alone, instead of the value of all.
                          type: string
                          minLength: 1
                          maxLength: 317
                    fixed:
                      description: Monthly amounts, such as a support contract.
                      type: array
                      maxItems: 20
                      x-kubernetes-list-type: map
                      x-kubernetes-list-map-keys: [name]
                      items:
                        type: object
                        required: [name, perMonth]
                        x-kubernetes-validations:
                          - rule: self.by != 'evenly' || !has(self.resource)
                            message: what is shared evenly takes no resource
                        properties:
                          name:
                            description: What the statements call it.
                            type: string
                            minLength: 1
                            maxLength: 63
                          perMonth:
                            description: The amount for a whole month, as a quoted decimal.
                            type: string
                            maxLength: 31
                            x-kubernetes-validations:
                              - rule: self.matches(r'^[0-9]{1,15}(\.[0-9]{1,15})?$')
                                message: >-
                                  must be an amount such as "1200": only digits, with a point before any decimals
                          by:
                            description: What each tenant's share is in proportion to.
                            type: string
                            enum: [allocation, guarantee, evenly]
                            default: allocation
                          resource:
                            description: Weigh the hours of this resource alone, instead of the value of all.
                            type: string
                            minLength: 1
                            maxLength: 317
