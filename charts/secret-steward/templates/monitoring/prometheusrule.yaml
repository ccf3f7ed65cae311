{{- if .Values.prometheusRule.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: secret-steward
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- merge (dict) .Values.prometheusRule.labels (include "secret-steward.labels" . | fromYaml) | toYaml | nindent 4 }}
spec:
  groups:
    - name: secret-steward
      rules:
        - alert: SecretStewardDown
          expr: absent(secret_steward_build_info)
          for: 5m
          labels: {severity: critical}
          annotations:
            summary: No replica of secret-steward is being scraped.
        {{- if .Values.canary.enabled }}
        - alert: SecretStewardNotCalled
          expr: min(secret_steward_canary_success) == 0
          for: 5m
          labels: {severity: critical}
          annotations:
            summary: The API server is not calling secret-steward. Its log has the likely cause.
        {{- end }}
        - alert: SecretStewardCertificateExpiring
          expr: min by (certificate) (secret_steward_certificate_expiry_timestamp_seconds) - time() < 14 * 86400
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: A certificate of secret-steward expires within 14 days and has not been renewed.
        - alert: SecretStewardApiErrors
          expr: sum by (verb, resource) (rate(secret_steward_api_errors_total[5m])) > 0
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: Requests of secret-steward to the API server keep failing. Its log has the cause.
        {{- if .Values.replication.kinds }}
        - alert: SecretStewardCleanupStalled
          expr: >-
            max(secret_steward_cleanup_synced) == 0
            or (min(secret_steward_cleanup_overdue) > 0
            and sum(increase(secret_steward_copies_deleted_total[15m])) == 0)
          for: 30m
          labels: {severity: warning}
          annotations:
            summary: The cleanup of secret-steward cannot watch the cluster, or cannot delete dropped copies.
        - alert: SecretStewardCopiesHeld
          expr: max(secret_steward_copies_held) > 0
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: Copies that their source has dropped, or whose source is deleted, are held and get no updates.
            description: Run `secret-steward status` for the source, the reason and the command that ends the hold.
        - alert: SecretStewardCopiesMissing
          expr: min(secret_steward_copies_missing) > 0
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: A source targets namespaces whose copy is absent or outdated.
            description: Run `secret-steward audit -A --type missing-copy`.
        - alert: SecretStewardCopiesBlocked
          expr: min(secret_steward_copies_blocked) > 0
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: The replicator will not write copies that a source targets, so a rotation will not reach them.
            description: Run `secret-steward status` for the source, the cause and the remediation.
        {{- end }}
        {{- if ne .Values.stalePods.action "none" }}
        - alert: SecretStewardStalePods
          expr: max(secret_steward_stale_pods) > 0
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: Pods hold a ServiceAccount token that may no longer work.
            description: Run `secret-steward audit -A --type stale-pod`.
        {{- end }}
{{- end }}
