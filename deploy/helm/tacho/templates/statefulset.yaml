{{- $scheme := include "tacho.adminScheme" . | upper -}}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ include "tacho.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "tacho.labels" . | nindent 4 }}
spec:
  replicas: {{ int .Values.replicas }}
  serviceName: {{ include "tacho.name" . }}-pods
  # Replicas may start together. Updates still go one pod at a time.
  podManagementPolicy: Parallel
  # The next pod is stopped only when balancers have had time to learn of this one.
  minReadySeconds: {{ int .Values.pauseSeconds }}
  # A volume may hold receipts that PostgreSQL does not have yet.
  persistentVolumeClaimRetentionPolicy:
    whenDeleted: Retain
    whenScaled: Retain
  selector:
    matchLabels:
      {{- include "tacho.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- merge (include "tacho.labels" . | fromYaml) .Values.podLabels | toYaml | nindent 8 }}
      annotations:
        {{- merge (dict "checksum/config" (include "tacho.config" . | sha256sum)) .Values.podAnnotations | toYaml | nindent 8 }}
    spec:
      # The pause counts against it. The last 30 s are for cancelling what is left, and storing its receipts.
      terminationGracePeriodSeconds: {{ add .Values.pauseSeconds .Values.drainSeconds 30 }}
      automountServiceAccountToken: false
      # They would be named TACHO_…, like Tacho's own variables.
      enableServiceLinks: false
      securityContext:
        {{- toYaml .Values.podSecurityContext | nindent 8 }}
      {{- range $field, $value := pick .Values "nodeSelector" "tolerations" "affinity" "priorityClassName" | merge (dict "imagePullSecrets" .Values.image.pullSecrets) }}
      {{- if $value }}
      {{- dict $field $value | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
      topologySpreadConstraints:
        {{- with .Values.topologySpreadConstraints }}
        {{- toYaml . | nindent 8 }}
        {{- else }}
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "tacho.selector" . | nindent 14 }}
        {{- end }}
      containers:
        - name: tacho
          image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          # The image names the listeners and the data folder.
          args: [--config, /etc/tacho/tacho.toml]
          ports:
            - { name: proxy, containerPort: 4100 }
            - { name: admin, containerPort: 4101 }
          {{- with .Values.existingSecret }}
          envFrom:
            - secretRef: { name: {{ quote . }} }
          {{- end }}
          {{- if or .Values.env (include "tacho.isCluster" .) }}
          env:
            {{- if include "tacho.isCluster" . }}
            # By name, so that a pod does not start without them. It would make tokens that no other replica knows.
            {{- range list "TACHO_ADMIN_TOKEN" "TACHO_ADMIN_READ_TOKEN" }}
            - name: {{ . }}
              valueFrom:
                secretKeyRef: { name: {{ quote $.Values.existingSecret }}, key: {{ . }} }
            {{- end }}
            {{- end }}
            {{- with .Values.env }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          {{- end }}
          # On the admin listener, which stays up through a drain and has connections of its own under overload.
          startupProbe:
            httpGet: { path: /healthz, port: admin, scheme: {{ $scheme }} }
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: {{ div (add .Values.startSeconds 1) 2 }}
          readinessProbe:
            httpGet: { path: /readyz, port: admin, scheme: {{ $scheme }} }
            periodSeconds: 3
            timeoutSeconds: 2
            failureThreshold: 2
          # Slow to act, since a restart cuts streams.
          livenessProbe:
            httpGet: { path: /healthz, port: admin, scheme: {{ $scheme }} }
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          # Tacho closes its port at SIGTERM, which could come before the pod has left the Service.
          lifecycle:
            preStop:
              sleep: { seconds: {{ int .Values.pauseSeconds }} }
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            {{- toYaml .Values.securityContext | nindent 12 }}
          resources:
            {{- toYaml .Values.resources | nindent 12 }}
          volumeMounts:
            - { name: config, mountPath: /etc/tacho, readOnly: true }
            - { name: data, mountPath: /var/lib/tacho }
            - { name: tmp, mountPath: /tmp }
      volumes:
        - name: config
          projected:
            sources:
              - configMap: { name: {{ include "tacho.name" . }} }
              {{- with .Values.files }}
              {{- toYaml . | nindent 14 }}
              {{- end }}
        # SQLite sorts a large report there.
        - name: tmp
          emptyDir: {}
  volumeClaimTemplates:
    - metadata:
        name: data
        # Nothing in here may change at an upgrade, so there is no label with a version.
        labels:
          {{- include "tacho.selector" . | nindent 10 }}
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .Values.persistence.storageClass }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests: { storage: {{ quote .Values.persistence.size }} }
