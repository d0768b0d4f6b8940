image:
  # No image is published. Build deploy/Dockerfile, and push it to a registry of your own.
  repository: registry.example/tacho
  # Default: the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# More than one needs a [cluster] table in `config`.
replicas: 1

# The text of tacho.toml, as from --set-file config=FILE. The chart decides the listeners, the data folder and
# timeouts.drain, and makes first_key false unless it is set here. A change replaces the pods one at a time.
config: |
  [[upstreams]]
  name = "builtin"
  kind = "builtin"
  model = "ibm-granite/granite-4.0-350m"

# A Secret whose keys become environment variables: those that `config` names, and TACHO_ADMIN_TOKEN and
# TACHO_ADMIN_READ_TOKEN, which a cluster must have. A lone replica with no Secret makes its own tokens.
existingSecret: ""

# More variables, as in a container's `env`.
env: []

# Files that `config` names, such as a CA's certificate. Each entry is a source of a projected volume. Its keys
# lie beside tacho.toml, so that postgres_ca_file = "ca.pem" finds this one:
#   - secret: { name: postgres-ca, items: [{ key: ca.crt, path: ca.pem }] }
files: []

# How long running requests get when a pod stops. Make it your longest stream: a pod goes as soon as its
# last request has ended. The pod's grace period follows from it.
drainSeconds: 600

# How long a stopping pod still takes new requests, while balancers learn that it is going.
pauseSeconds: 10

# How long a pod may take to start, downloading a model included.
startSeconds: 900

# Each replica's own volume: its outbox, or a lone replica's whole ledger. SQLite needs a block device,
# not NFS. Kubernetes lets neither of these change later.
persistence:
  size: 10Gi
  # Default: the cluster's default class.
  storageClass: ""

service:
  proxy: { type: ClusterIP, port: 4100, annotations: {} }
  admin: { type: ClusterIP, port: 4101, annotations: {} }

# The limit leaves room for limits.bodies_in_memory, 1 GiB by default, or for the small model above.
resources:
  requests: { cpu: 500m, memory: 1Gi }
  limits: { memory: 2Gi }

# For a cluster.
podDisruptionBudget:
  enabled: true
  maxUnavailable: 1

# These two need the Prometheus Operator. `labels` are those by which your Prometheus selects them.
podMonitor:
  enabled: false
  labels: {}
  interval: 15s
  # If the admin listener has TLS.
  tlsConfig: {}
# The rules cover every Tacho that a Prometheus scrapes, so one release should have them.
prometheusRule:
  enabled: false
  labels: {}

podSecurityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  # Otherwise each start would open the volume's private files to the group.
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: { type: RuntimeDefault }
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: { drop: [ALL] }

podAnnotations: {}
podLabels: {}
nodeSelector: {}
tolerations: []
affinity: {}
# Default: on different nodes, where that can be done.
topologySpreadConstraints: []
priorityClassName: ""
