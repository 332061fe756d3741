apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: budgetblocks.queueledger.io
spec:
  group: queueledger.io
  scope: Cluster
  names:
    kind: BudgetBlock
    listKind: BudgetBlockList
    plural: budgetblocks
    singular: budgetblock
  versions:
    - name: v1alpha1
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          description: >-
            The tenants and queues whose new workloads are refused. The reconciler writes the one
            object, `current`, and deletes it when no Budget blocks.
          type: object
          required: [spec]
          properties:
            apiVersion: {type: string}
            kind: {type: string}
            metadata: {type: object}
            spec:
              type: object
              properties:
                tenants:
                  type: object
                  additionalProperties: &block
                    type: object
                    required: [until, message]
                    properties:
                      until:
                        description: When the block lapses, unless the reconciler renews it.
                        type: string
                        format: date-time
                      message: {type: string, description: What a refused user is told.}
                queues:
                  type: object
                  additionalProperties: *block
