# The console at https://ledger.example.com, for everyone whom Kubernetes RBAC lets read usage.
ingress:
  host: ledger.example.com
  className: nginx
  tlsSecret: ledger-tls
oidc:
  issuerUrl: https://login.example.com
  clientId: queueledger
  secret: queueledger-oidc
  usernameClaim: email
  groupsClaim: groups
  groupsPrefix: "oidc:"
