{{- if .Values.prometheusRule.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "tacho.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- merge (include "tacho.labels" . | fromYaml) .Values.prometheusRule.labels | toYaml | nindent 4 }}
spec:
  {{- /* The file is a link to deploy/prometheus/alerts.yml. `helm package` puts the text in its place. */}}
  groups:
    {{- (.Files.Get "files/alerts.yml" | fromYaml).groups | required "files/alerts.yml has no rules: it must be a symbolic link" | toYaml | nindent 4 }}
{{- end }}
