{{/*
What a pod is given, by its role: `settings`, the `secrets` among them, and the
`mounts` under /etc/queueledger. Takes the root and the role.
*/}}
{{- define "queueledger.given" -}}
{{- $values := (first .).Values }}
{{- $role := last . }}
{{- $kafka := $values.kafka }}
{{- $settings := dict "host" "0.0.0.0" "log_format" "json" }}
{{- range $name, $value := $values.settings }}
  {{- $_ := set $settings $name (kindIs "float64" $value | ternary (toJson $value) (join "," $value)) }}
{{- end }}
{{- $_ := mergeOverwrite $settings (dict
  "cluster_name" $values.clusterName "timezone" $values.timezone
  "scheduler_config" $values.schedulerConfig "namespace" (first .).Release.Namespace
  "data_dir" "/var/lib/queueledger" "port" "8470" "metrics_port" "9470") }}
{{- $secrets := dict }}
{{- $mounts := dict }}

{{- /* Optional, so that no pod waits for it. Until it is there, every scrape is refused. */}}
{{- $_ := set $mounts "metrics" (dict "secretName" (include "queueledger.metricsSecret" (first .)) "optional" true "items" (list (dict "key" "token" "path" "token"))) }}
{{- $_ := set $settings "metrics_token_file" "/etc/queueledger/metrics/token" }}

{{- if include "queueledger.usesDatabase" . }}
  {{- $database := $values.database }}
  {{- if include "queueledger.ownsDatabase" (first .) }}
    {{- $database = dict "secret" "queueledger-postgres" "key" "url" "tlsSecret" "queueledger-postgres" }}
  {{- end }}
  {{- $_ := set $secrets "database_url" (dict "name" $database.secret "key" $database.key) }}
  {{- with $database.tlsSecret }}{{ $_ := set $mounts "database" (dict "secretName" .) }}{{ end }}
{{- end }}

{{- /* The reconciler must know how the ledger is fed, but never talks to Kafka. */}}
{{- if and $kafka.bootstrap (ne $role "admission") }}
  {{- $_ := set $settings "kafka_bootstrap" $kafka.bootstrap }}
{{- end }}
{{- if and $kafka.bootstrap (not (has $role (list "admission" "reconciler"))) }}
  {{- with $kafka.protocol }}{{ $_ := set $settings "kafka_protocol" . }}{{ end }}
  {{- with $kafka.username }}
    {{- $_ := mergeOverwrite $settings (dict "kafka_username" . "kafka_mechanism" $kafka.mechanism) }}
    {{- $_ := set $secrets "kafka_password" (dict "name" $kafka.passwordSecret "key" $kafka.passwordKey) }}
  {{- end }}
  {{- with $kafka.caSecret }}
    {{- $_ := set $mounts "kafka-ca" (dict "secretName" . "items" (list (dict "key" "ca.crt" "path" "ca.crt"))) }}
    {{- $_ := set $settings "kafka_ca_file" "/etc/queueledger/kafka-ca/ca.crt" }}
  {{- end }}
  {{- with $kafka.clientSecret }}
    {{- $_ := set $mounts "kafka-client" (dict "secretName" .) }}
    {{- $_ := set $settings "kafka_cert_file" "/etc/queueledger/kafka-client/tls.crt" }}
    {{- $_ := set $settings "kafka_key_file" "/etc/queueledger/kafka-client/tls.key" }}
  {{- end }}
{{- end }}

{{- if and (eq $role "reconciler") ($values.alerts).secret }}
  {{- /* Optional, so that a missing Secret stops the alerts and not the queues. */}}
  {{- $_ := set $mounts "alerts" (dict "secretName" $values.alerts.secret "optional" true) }}
  {{- $_ := set $settings "alert_receivers_file" (print "/etc/queueledger/alerts/" $values.alerts.key) }}
{{- end }}
{{- if eq $role "admission" }}
  {{- $_ := set $mounts "admission" (dict "secretName" "queueledger-admission-tls") }}
  {{- $_ := mergeOverwrite $settings (dict "admission_port" "8443" "admission_cert_dir" "/etc/queueledger/admission") }}
{{- end }}
{{- if eq $role "api" }}
  {{- $_ := set $mounts "api" (dict "secretName" ($values.tls.apiSecret | default "queueledger-api-tls")) }}
  {{- $_ := set $settings "cert_dir" "/etc/queueledger/api" }}
{{- end }}
{{- $retention := $values.retention | default dict }}
{{- if and $retention.months (not $retention.existingClaim) }}{{ fail "retention.months needs retention.existingClaim, for the archives" }}{{ end }}
{{- if and (eq $role "api") $retention.existingClaim }}
  {{- $_ := set $settings "archive_dir" "/var/lib/queueledger-archives" }}
  {{- with $retention.months }}{{ $_ := set $settings "retention_months" (toString (int .)) }}{{ end }}
{{- end }}
{{- $prometheus := $values.prometheus | default dict }}
{{- if and (eq $role "api") $prometheus.url }}
  {{- range $name, $value := dict "prometheus_url" $prometheus.url
    "prometheus_selector" $prometheus.selector "prometheus_cluster_label" $prometheus.clusterLabel }}
    {{- with $value }}{{ $_ := set $settings $name . }}{{ end }}
  {{- end }}
  {{- /* Optional, so that a missing Secret stops the sampling and not the API. */}}
  {{- with $prometheus.tokenSecret }}
    {{- if not (hasPrefix "https://" $prometheus.url) }}{{ fail "prometheus.tokenSecret needs an https:// prometheus.url" }}{{ end }}
    {{- $_ := set $mounts "prometheus-token" (dict "secretName" . "optional" true "items" (list (dict "key" ($prometheus.tokenKey | default "token") "path" "token"))) }}
    {{- $_ := set $settings "prometheus_token_file" "/etc/queueledger/prometheus-token/token" }}
  {{- end }}
  {{- with $prometheus.caSecret }}
    {{- $_ := set $mounts "prometheus-ca" (dict "secretName" . "optional" true "items" (list (dict "key" "ca.crt" "path" "ca.crt"))) }}
    {{- $_ := set $settings "prometheus_ca_file" "/etc/queueledger/prometheus-ca/ca.crt" }}
  {{- end }}
{{- end }}
{{- $oidc := $values.oidc | default dict }}
{{- if and (eq $role "api") $oidc.issuerUrl }}
  {{- $host := dig "host" "" ($values.ingress | default dict) }}
  {{- if not (or $oidc.consoleUrl $host) }}{{ fail "oidc needs ingress.host or oidc.consoleUrl" }}{{ end }}
  {{- $required := list }}
  {{- range $claim, $value := $oidc.requiredClaims }}{{ $required = append $required (print $claim "=" $value) }}{{ end }}
  {{- range $name, $value := dict
    "console_url" ($oidc.consoleUrl | default (print "https://" $host))
    "oidc_issuer_url" $oidc.issuerUrl "oidc_client_id" $oidc.clientId
    "oidc_scopes" (concat (list "openid") ($oidc.scopes | default list) | uniq | join ",")
    "oidc_username_claim" $oidc.usernameClaim "oidc_username_prefix" $oidc.usernamePrefix
    "oidc_groups_claim" $oidc.groupsClaim "oidc_groups_prefix" $oidc.groupsPrefix
    "oidc_required_claims" (join "," $required) "oidc_session_seconds" (int $oidc.sessionSeconds) }}
    {{- with $value }}{{ $_ := set $settings $name (toString .) }}{{ end }}
  {{- end }}
  {{- with $oidc.secret }}
    {{- $_ := set $secrets "oidc_client_secret" (dict "name" . "key" ($oidc.secretKey | default "client-secret")) }}
  {{- end }}
  {{- with $oidc.caSecret }}
    {{- $_ := set $mounts "oidc-ca" (dict "secretName" . "items" (list (dict "key" "ca.crt" "path" "ca.crt"))) }}
    {{- $_ := set $settings "oidc_ca_file" "/etc/queueledger/oidc-ca/ca.crt" }}
  {{- end }}
{{- end }}
{{- dict "settings" $settings "secrets" $secrets "mounts" $mounts | toYaml }}
{{- end }}

{{/*
Pods behind a Service stay in it while Kafka or PostgreSQL is down: the webhooks need neither, and
the API says what is wrong. The others are ready only when all of their work goes on.
*/}}
{{- define "queueledger.readiness" -}}
/readyz{{ if has . (list "admission" "api") }}?part={{ . }}{{ end }}
{{- end }}
