# -- Number of replicas. There is no leader election: each replica serves reviews and runs the controllers.
replicaCount: 2

# -- Mode of every namespace without the label secret-steward.io/mode, including new ones: off, observe or enforce.
# The label with the value `off` excludes a namespace. kube-system and the release's namespace are always excluded.
defaultMode: "off"

# -- Labels for every object of the release.
commonLabels: {}

image:
  # -- Image repository. `make publish` sets it in the published chart.
  repository: secret-steward
  # -- Image tag. Empty means the chart's appVersion.
  tag: ""
  # -- Image digest (sha256:...). It overrides the tag.
  digest: ""
  # -- The container's `imagePullPolicy`.
  pullPolicy: IfNotPresent

# -- References to registry credentials, as in a pod: `[{name: my-registry}]`.
imagePullSecrets: []

webhook:
  # -- Base URL (`https://...`) of a server outside the cluster. The chart then installs no pods.
  url: ""
  # -- Failure policy of the mutating webhook in `enforce` namespaces: Ignore or Fail.
  # `observe`, the guards and the canary always fail open.
  failurePolicy: Ignore
  # -- The API server's timeout for a review. The webhook's own API requests take at most 1.5 s, or `--review-deadline` in extraArgs.
  timeoutSeconds: 5
  # -- The pods' HTTPS port. Private GKE clusters let the control plane reach only 443 and 10250.
  # On EKS Fargate, and with `hostNetwork`, 10250 is the kubelet's.
  port: 10250
  # -- Annotations for both webhook configurations. AKS needs `admissions.enforcer/disabled: "true"`.
  annotations: {}
  # -- Additional `matchExpressions` that a namespace must satisfy to be enrolled, regardless of its mode.
  extraNamespaceTerms: []

admin:
  # -- The pods' HTTP port for probes and metrics.
  port: 8081

replication:
  # -- Kinds whose dropped copies are deleted: any of secrets, configmaps and rolebindings.
  # The RBAC rules cover only these kinds. An empty list disables the cleanup.
  kinds: [secrets, configmaps]
  # -- How long a copy must stay untargeted before it is deleted: the time to undo an edit.
  cleanupDelay: 30s
  # -- `always` holds a dropped copy while it is in use, until the change is approved. `never` deletes it even if in use,
  # and lets the replicator delete the copies of a deleted source immediately.
  # With either, a copy is held while its source has a new target that matches no namespace.
  holdInUse: always
  # -- API groups whose custom resources hold a dropped copy that their `spec` names. A group need not be installed.
  # The server and the verifier role may list every resource in these groups. An empty list grants nothing.
  # @default -- The groups of cert-manager, Flux, Istio, Traefik, the Prometheus Operator and six more projects
  consumerGroups:
    - cert-manager.io
    - extensions.istio.io
    - external-secrets.io
    - gateway.envoyproxy.io
    - helm.toolkit.fluxcd.io
    - image.toolkit.fluxcd.io
    - k8s.nginx.org
    - keda.sh
    - kustomize.toolkit.fluxcd.io
    - monitoring.coreos.com
    - networking.istio.io
    - notification.toolkit.fluxcd.io
    - postgresql.cnpg.io
    - projectcontour.io
    - source.toolkit.fluxcd.io
    - traefik.containo.us
    - traefik.io
  # -- A change that drops more copies than this deletes none until it is approved. null sets no limit.
  holdAbove: null
  # -- Annotate a source to resync a missing or outdated copy.
  # If false, the cluster-wide `patch` permission is not granted, and such a copy waits for the replicator's own resync.
  resync: true

# secret-steward reads these from the replicator's Deployment. A value that is not null overrides that one field.
# `secret-steward status` prints the result, and names each value that it needs.
replicator:
  # -- (string) The replicator's version, such as `2.12.6`. Set it if the image tag is not `vX.Y.Z`, or if the
  # replicator runs outside the cluster. Null: discover it.
  version: null
  # -- (list) The patterns in its `-push-allowed-source-namespaces`, each matching a whole name. Null: discover them.
  pushAllowedSourceNamespaces: null
  # -- (bool) Whether it runs with `-allow-all`, so that any namespace may pull any Secret. Null: discover it.
  allowAll: null
  # -- (list) The patterns in its `-exclude-namespaces`, each matching any part of a name. Null: discover them.
  excludeNamespaces: null
  # -- (list) The kinds that it has disabled: any of `secrets`, `configmaps`, `roles`, `rolebindings` and
  # `serviceaccounts`. Null: discover them.
  disabledKinds: null
  # -- (string) Its ServiceAccount, as `NAMESPACE/NAME`. Retention denies only its deletes. Null: discover it.
  serviceAccount: null

serviceAccounts:
  # -- Keep the Secret lists and the cloud identity of a ServiceAccount when a replace omits them.
  carryOver: true
  # -- Additional ServiceAccount annotations to keep when a replace omits them: keys, or
  # `prefix/*`. A cloud identity is kept by default; list it to keep it even if the field manager that set it omits it.
  keepAnnotations: []

guards:
  # -- Warn before a credential is lost, and enforce `protect`. Retention does not depend on this value.
  enabled: true

stalePods:
  # -- Action for pods that hold an invalid ServiceAccount token.
  # `evict`: report them, and evict them in namespaces labelled secret-steward.io/repair=true.
  # `report`: only report them; the eviction permission is not granted.
  # `none`: do not scan for them.
  action: evict

confinement:
  # -- From Kubernetes 1.30, admission policies limit secret-steward's ServiceAccount to deleting copies, annotating sources,
  # evicting pods in namespaces with the repair label, and setting caBundle.
  enabled: true

rbac:
  # -- Create the RBAC objects. If false, you must grant the permissions to secret-steward's ServiceAccount.
  create: true

serviceAccount:
  # -- Annotations for secret-steward's ServiceAccount.
  annotations: {}

tls:
  # -- `self`: the server issues and renews its own certificate.
  # `cert-manager`: cert-manager issues it and injects caBundle.
  # `secret`: you provide it, with tls.secretName and tls.caBundle.
  mode: self
  # -- For mode secret: a Secret in the release's namespace with tls.crt and tls.key.
  secretName: ""
  # -- For mode secret: the PEM certificate of the issuing CA.
  caBundle: ""
  certManager:
    # -- An issuer that sets ca.crt: {name, kind, group}. Empty creates a private CA.
    issuerRef: {}
  # -- CA certificates in PEM format. If set, clients must present a certificate that one of these CAs signed.
  clientCA: ""

canary:
  # -- Checks, with a dry run, that the API server calls the webhook.
  enabled: true
  # -- Interval of each replica's check.
  interval: 1m

flowSchema:
  # -- From Kubernetes 1.20, queues secret-steward's requests separately from the writes that wait for its reviews.
  enabled: true
  # -- The PriorityLevelConfiguration for those requests.
  priorityLevel: workload-high

log:
  # -- Log level: error, warn, info, debug or trace.
  level: info
  # -- Log format: text or json.
  format: text

# -- Additional flags for `serve`. `status` and `explain` do not read them, so use a chart value if one exists.
extraArgs: []
# -- Additional environment variables for the container.
extraEnv: []

# -- For clusters whose control plane cannot reach pods. Set webhook.port too: 10250 is the kubelet's.
hostNetwork: false
# -- Empty means ClusterFirst, or ClusterFirstWithHostNet with hostNetwork.
dnsPolicy: ""

# -- The memory limit covers a flood of the largest reviews.
resources:
  requests:
    cpu: 10m
    memory: 32Mi
  limits:
    memory: 192Mi

# -- The `restricted` Pod Security profile. The image's user is numeric, so OpenShift can pick its own.
# Set `seccompProfile: null` for OpenShift up to 4.10.
podSecurityContext:
  runAsNonRoot: true
  seccompProfile:
    type: RuntimeDefault
# -- The container's security context.
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]

podDisruptionBudget:
  # -- Allows a node drain to evict only one replica at a time.
  enabled: true

# -- Empty spreads the replicas over nodes and zones where it can.
topologySpreadConstraints: []
# -- The pods' node selector.
nodeSelector: {}
# -- The pods' tolerations.
tolerations: []
# -- The pods' affinity rules.
affinity: {}
# -- The pods' PriorityClass.
priorityClassName: ""
# -- Annotations for the pods.
podAnnotations: {}
# -- Labels for the pods.
podLabels: {}

networkPolicy:
  # -- Creates a NetworkPolicy that allows ingress only to the webhook port and the admin port.
  enabled: false
  # -- Peers that may call the webhook: the API server's addresses. Empty allows all peers.
  webhookFrom: []
  # -- Peers that may read the metrics. Empty allows all peers.
  metricsFrom: []

serviceMonitor:
  # -- Creates a ServiceMonitor for the Prometheus Operator.
  enabled: false
  # -- Namespace of the ServiceMonitor. Empty means the release's namespace.
  namespace: ""
  # -- The endpoint's `relabelings`.
  relabelings: []
  # -- The endpoint's `metricRelabelings`.
  metricRelabelings: []
  # -- Scrape interval.
  interval: 30s
  # -- Labels that your Prometheus selects it by.
  labels: {}

prometheusRule:
  # -- Creates a PrometheusRule with secret-steward's alerts.
  enabled: false
  # -- Labels that your Prometheus selects it by.
  labels: {}

grafanaDashboard:
  # -- Puts dashboard.json into a ConfigMap, for the sidecar of Grafana's chart to load.
  enabled: false
  # -- Namespace of the ConfigMap. Empty means the release's namespace.
  namespace: ""
  # -- Labels that the sidecar selects it by.
  labels:
    grafana_dashboard: "1"
