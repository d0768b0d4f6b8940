{{/* A pod's revision label is this and a hash, and may have 63 characters. */}}
{{- define "tacho.name" -}}
{{- ternary .Release.Name (printf "%s-tacho" .Release.Name) (contains "tacho" .Release.Name) | trunc 52 | trimSuffix "-" -}}
{{- end -}}

{{- define "tacho.selector" -}}
app.kubernetes.io/name: tacho
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- define "tacho.labels" -}}
{{ include "tacho.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
helm.sh/chart: {{ printf "%s-%s" .Chart.Name .Chart.Version | replace "+" "_" }}
{{- end -}}

{{/* "true", or nothing. */}}
{{- define "tacho.isCluster" -}}
{{- if hasKey (fromToml .Values.config) "cluster" }}true{{ end -}}
{{- end -}}

{{- define "tacho.adminScheme" -}}
{{- if dig "admin" "tls" "" (fromToml .Values.config) }}https{{ else }}http{{ end -}}
{{- end -}}
