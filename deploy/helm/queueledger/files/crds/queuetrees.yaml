apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: queuetrees.queueledger.io
spec:
  group: queueledger.io
  scope: Cluster
  names:
    kind: QueueTree
    listKind: QueueTreeList
    plural: queuetrees
    singular: queuetree
  versions:
    - name: v1alpha1
      served: true
      storage: true
      additionalPrinterColumns:
        - {name: Open, type: boolean, jsonPath: .status.open}
        - {name: Message, type: string, jsonPath: .status.message}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
      schema:
        openAPIV3Schema:
          description: >-
            How an opted-in Queue of the same name is shared between namespaces. Only queueledger
            writes it, by compare-and-swap, before it writes a mirror.
          type: object
          properties:
            apiVersion: {type: string}
            kind: {type: string}
            metadata: {type: object}
            status:
              type: object
              x-kubernetes-map-type: atomic
              properties:
                open: {type: boolean, description: Whether the Queue is sealed and empty and so may have children.}
                sealedAt: {type: string, format: date-time, description: When the policy was first seen to refuse workloads on the Queue.}
                message: {type: string, description: Why the Queue cannot have children yet.}
                usedBy:
                  description: The namespaces that used the Queue when it was opted in, or since. While it has any, the Queue is not sealed.
                  type: array
                  items: {type: string}
                shares:
                  description: The deserved and guaranteed resources set aside for each namespace.
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
