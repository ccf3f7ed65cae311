# Values for a certificate from your own cert-manager issuer:
#
#   helm upgrade --install secret-steward charts/secret-steward -n secret-steward --create-namespace \
#     --set image.repository=REGISTRY/secret-steward -f certs/cert-manager-values.yaml
#
# The issuer must put its authority into the Secret's ca.crt, as CA and Vault issuers do and ACME
# doesn't. Without issuerRef, the chart creates a private authority.
tls:
  mode: cert-manager
  certManager:
    issuerRef:
      kind: ClusterIssuer
      name: internal-ca
