{{- if and .Values.podDisruptionBudget.enabled (gt (int .Values.replicas) 1) }}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "tacho.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "tacho.labels" . | nindent 4 }}
spec:
  maxUnavailable: {{ toYaml .Values.podDisruptionBudget.maxUnavailable }}
  # A pod that serves nothing should not hold up the drain of a node.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "tacho.selector" . | nindent 6 }}
{{- end }}
