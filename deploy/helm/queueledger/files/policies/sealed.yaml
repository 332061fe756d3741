# The reconciler writes the policy itself, from ../seal/policy.yaml, once a Queue is opted in.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: queueledger-sealed
spec:
  policyName: queueledger-sealed
  validationActions: [Deny]
