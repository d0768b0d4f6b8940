{{- range $port, $suffix := dict "proxy" "" "admin" "-admin" }}
{{- $service := get $.Values.service $port }}
apiVersion: v1
kind: Service
metadata:
  name: {{ include "tacho.name" $ }}{{ $suffix }}
  namespace: {{ $.Release.Namespace | quote }}
  labels:
    {{- include "tacho.labels" $ | nindent 4 }}
  {{- with $service.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ $service.type }}
  {{- if eq $port "admin" }}
  # Each replica has its own view of the engines, so a dashboard should stay with one.
  sessionAffinity: ClientIP
  {{- end }}
  selector:
    {{- include "tacho.selector" $ | nindent 4 }}
  ports:
    - { name: {{ $port }}, port: {{ int $service.port }}, targetPort: {{ $port }} }
---
{{- end }}
# Gives each pod a name, ready or not.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "tacho.name" . }}-pods
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "tacho.labels" . | nindent 4 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    {{- include "tacho.selector" . | nindent 4 }}
  ports:
    - { name: admin, port: 4101, targetPort: admin }
