apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "tacho.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "tacho.labels" . | nindent 4 }}
data:
  tacho.toml: |
    {{- include "tacho.config" . | trim | nindent 4 }}
