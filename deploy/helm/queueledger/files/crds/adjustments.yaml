apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: adjustments.queueledger.io
spec:
  group: queueledger.io
  scope: Cluster
  names:
    kind: Adjustment
    listKind: AdjustmentList
    plural: adjustments
    singular: adjustment
  versions:
    - name: v1alpha1
      served: true
      storage: true
      additionalPrinterColumns:
        - {name: Tenant, type: string, jsonPath: .spec.tenant}
        - {name: Month, type: string, jsonPath: .spec.month}
        - {name: Amount, type: string, jsonPath: .spec.amount}
        - {name: Author, type: string, jsonPath: '.metadata.annotations.queueledger\.io/author'}
        - {name: Reason, type: string, jsonPath: .spec.reason}
      schema:
        openAPIV3Schema:
          description: >-
            A charge or credit on a tenant's statement for a month or, if that month is closed, on
            the next to be closed. Once it is on a statement, deleting it changes nothing.
          type: object
          required: [spec]
          properties:
            apiVersion: {type: string}
            kind: {type: string}
            metadata: {type: object}
            spec:
              type: object
              required: [tenant, month, amount, reason]
              x-kubernetes-validations:
                - rule: self == oldSelf
                  message: an Adjustment cannot change; create another for the difference
              properties:
                tenant:
                  type: string
                  maxLength: 63
                  x-kubernetes-validations:
                    - rule: self.matches(r'^[A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?$')
                      message: >-
                        must be a tenant's name, which has only letters, digits, '-', '_' and '.'
                month:
                  description: The month to adjust, such as 2026-03.
                  type: string
                  maxLength: 7
                  x-kubernetes-validations:
                    - rule: self.matches(r'^2[0-9]{3}-(0[1-9]|1[0-2])$')
                      message: >-
                        must be a month such as 2026-03
                amount:
                  description: A quoted decimal in the statement's currency. A credit is negative.
                  type: string
                  maxLength: 20
                  x-kubernetes-validations:
                    - rule: self.matches(r'^-?[0-9]{1,15}(\.[0-9]{1,3})?$')
                      message: >-
                        must be an amount such as "-20.50": digits, with a point before up to three decimals
                reason:
                  description: The reason for the adjustment, which is shown on the tenant's statement.
                  type: string
                  minLength: 1
                  maxLength: 500
