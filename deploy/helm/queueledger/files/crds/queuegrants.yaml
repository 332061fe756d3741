apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: queuegrants.queueledger.io
spec:
  group: queueledger.io
  scope: Cluster
  names:
    kind: QueueGrant
    listKind: QueueGrantList
    plural: queuegrants
    singular: queuegrant
  versions:
    - name: v1alpha1
      served: true
      storage: true
      additionalPrinterColumns:
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
      schema:
        openAPIV3Schema:
          description: >-
            What the NamespaceQueues in the namespace of the same name have been granted. Only
            queueledger writes it, by compare-and-swap, before it writes a mirror.
          type: object
          properties:
            apiVersion: {type: string}
            kind: {type: string}
            metadata: {type: object}
            status:
              type: object
              x-kubernetes-map-type: atomic
              properties:
                revision: {type: string, description: A value that changes with every write.}
                grants:
                  description: The grant of each NamespaceQueue.
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
