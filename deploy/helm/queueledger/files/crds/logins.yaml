apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: logins.queueledger.io
spec:
  group: queueledger.io
  scope: Cluster
  names:
    kind: Login
    listKind: LoginList
    plural: logins
    singular: login
  versions:
    - name: v1alpha1
      served: true
      storage: true
      additionalPrinterColumns:
        - {name: User, type: string, jsonPath: .spec.user.username}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
      schema:
        openAPIV3Schema:
          description: >-
            Tells queueledger's API who holds a secret, for five minutes. The queueledger command
            creates one, and deletes it when it is done.
          type: object
          required: [spec]
          properties:
            apiVersion: {type: string}
            kind: {type: string}
            metadata: {type: object}
            spec:
              type: object
              x-kubernetes-map-type: atomic
              x-kubernetes-validations:
                - {rule: self == oldSelf, message: a Login cannot change}
              required: [user, secretHash]
              properties:
                secretHash:
                  description: The SHA-256 of the secret.
                  type: string
                  pattern: ^[0-9a-f]{64}$
                user:
                  description: The creator's UserInfo. An admission policy refuses any other.
                  type: object
                  required: [username]
                  properties:
                    username: {type: string}
                    uid: {type: string}
                    groups: {type: array, items: {type: string}}
                    extra:
                      type: object
                      additionalProperties: {type: array, items: {type: string}}
