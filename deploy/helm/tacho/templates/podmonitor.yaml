{{- if .Values.podMonitor.enabled }}
{{- if not .Values.existingSecret }}
  {{- fail "podMonitor needs existingSecret, with the TACHO_ADMIN_READ_TOKEN that Prometheus is to send" }}
{{- end }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "tacho.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- merge (include "tacho.labels" . | fromYaml) .Values.podMonitor.labels | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- include "tacho.selector" . | nindent 6 }}
  podMetricsEndpoints:
    - port: admin
      scheme: {{ include "tacho.adminScheme" . }}
      interval: {{ .Values.podMonitor.interval }}
      authorization:
        credentials: { name: {{ quote .Values.existingSecret }}, key: TACHO_ADMIN_READ_TOKEN }
      {{- with .Values.podMonitor.tlsConfig }}
      tlsConfig:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      relabelings:
        # The alerts know the job by this name.
        - { action: replace, targetLabel: job, replacement: tacho }
        # A replica keeps its name, but not its address.
        - { action: replace, targetLabel: instance, sourceLabels: [__meta_kubernetes_pod_name] }
{{- end }}
