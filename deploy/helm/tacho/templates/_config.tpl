{{/* tacho.toml: the user's text with the chart's settings, unless the values would make a broken gateway. */}}
{{- define "tacho.config" -}}
{{- $config := fromToml .Values.config -}}
{{- with $config.Error -}}
  {{- fail (printf "config is not TOML: %s" .) -}}
{{- end -}}
{{- if dig "timeouts" "drain" "" $config -}}
  {{- fail "set drainSeconds in place of timeouts.drain in config, so that the pod's grace period fits it" -}}
{{- end -}}
{{- if gt (int .Values.replicas) 1 -}}
  {{- if not (include "tacho.isCluster" .) -}}
    {{- fail "more than one replica needs a [cluster] table in config: without it, each would have its own keys, budgets and ledger" -}}
  {{- end -}}
  {{- if $config.cluster.replica -}}
    {{- fail "leave cluster.replica out of config, so that each replica has its pod's name" -}}
  {{- end -}}
{{- end -}}
{{- if and (include "tacho.isCluster" .) (not .Values.existingSecret) -}}
  {{- fail "a cluster needs existingSecret, with the TACHO_ADMIN_TOKEN and TACHO_ADMIN_READ_TOKEN that its replicas share" -}}
{{- end -}}

{{- $_ := set $config "timeouts" (set (get $config "timeouts" | default dict) "drain" (printf "%ds" (int .Values.drainSeconds))) -}}
{{- /* It would stay in the pod's log. */ -}}
{{- $_ := set $config "first_key" (dig "first_key" false $config) -}}
{{- toToml $config -}}
{{- end -}}
