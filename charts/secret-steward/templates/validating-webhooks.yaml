{{/*
CEL: a new object has an annotation that may be a misspelled annotation of secret-steward or the
replicator.
*/}}
{{- define "secret-steward.createsAnnotatedObject" -}}
(request.operation == 'CREATE' && has(object.metadata.annotations) && object.metadata.annotations.exists(key,
key.startsWith('secret-steward.io/') || (key.contains('replicat') && !key.contains('/replicated-'))))
{{- end -}}

{{- define "secret-steward.guardCondition" -}}
{{- if eq . "serviceaccounts" -}}
request.operation == 'DELETE'
{{- else -}}
{{ include "secret-steward.hasAnnotation" (list
"replicator.v1.mittwald.de/replicate-to"
"replicator.v1.mittwald.de/replicate-to-matching"
"replicator.v1.mittwald.de/replicate-from"
"replicator.v1.mittwald.de/replication-allowed") }}
{{- end }}
|| {{ include "secret-steward.createsAnnotatedObject" . }}
{{- if eq . "configmaps" }}
|| (oldObject != null && has(oldObject.metadata.annotations) && 'secret-steward.io/protect' in oldObject.metadata.annotations)
|| (request.operation == 'UPDATE' && !has(object.data) && has(oldObject.metadata.annotations) && 'replicator.v1.mittwald.de/replicate-from' in oldObject.metadata.annotations)
{{- end }}
{{- if eq . "secrets" }}
|| request.operation == 'DELETE'
{{- $versionAnnotation := "'replicator.v1.mittwald.de/replicated-from-version'" }}
|| (request.operation == 'UPDATE' && ((has(object.metadata.annotations) && {{ $versionAnnotation }} in object.metadata.annotations
&& !(has(oldObject.metadata.annotations) && {{ $versionAnnotation }} in oldObject.metadata.annotations))
|| {{ include "secret-steward.removesDataKey" . }}))
{{- end }}
{{- end -}}
{{/* The fields that the retention webhook's entries share. */}}
{{- define "secret-steward.retentionFields" -}}
{{ include "secret-steward.webhookCommonFields" (list . "/retain") }}
rules:
  - apiGroups: [""]
    apiVersions: [v1]
    resources: {{ include "secret-steward.retainedKinds" . }}
    operations: [DELETE]
    scope: Namespaced
failurePolicy: Ignore
{{- end -}}
{{- $retentionScope := include "secret-steward.retentionScope" . }}
{{- if or .Values.guards.enabled (ne $retentionScope "off") }}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata:
  {{- include "secret-steward.webhookConfigurationMetadata" . | nindent 2 }}
webhooks:
{{- if .Values.guards.enabled }}
{{- $rules := list (list "serviceaccounts" "CREATE" "DELETE") }}
{{- range concat (list "secrets" "configmaps") (.Values.replication.kinds | default list) | uniq }}
{{- $rules = append $rules (list . "CREATE" "UPDATE" "DELETE") }}
{{- end }}
{{- range $group, $mode := include "secret-steward.modes" . | fromJson }}
{{- range $rule := $rules }}
  - name: {{ first $rule }}.guard.{{ $group }}.secret-steward.io
    {{- include "secret-steward.webhookCommonFields" (list $ (print "/validate/" $mode)) | nindent 4 }}
    {{- include "secret-steward.webhookRule" $rule | nindent 4 }}
    # With Fail, an unavailable webhook would block the deletion of namespaces.
    failurePolicy: Ignore
    {{- include "secret-steward.webhookSelectors" (list $ $group (first $rule) (include "secret-steward.guardCondition" (first $rule))) | nindent 4 }}
{{- end }}
{{- end }}
{{- end }}
{{- if eq $retentionScope "all" }}
  - name: retention.secret-steward.io
    {{- include "secret-steward.retentionFields" . | nindent 4 }}
    {{- /* A copy's namespace needs no label, so only the terms that exclude namespaces apply. */}}
    {{- $terms := list }}
    {{- range .Values.webhook.extraNamespaceTerms }}
    {{- if has .operator (list "NotIn" "DoesNotExist") }}
    {{- $terms = append $terms . }}
    {{- end }}
    {{- end }}
    {{- with $terms }}
    namespaceSelector:
      matchExpressions:
        {{- toYaml . | nindent 8 }}
    {{- end }}
    {{- /* The replicator's ServiceAccount is discovered at run time, so the server compares it. */}}
    matchConditions:
      - name: may-be-the-replicator-deleting-a-copy
        expression: >-
          has(oldObject.metadata.annotations)
          && 'replicator.v1.mittwald.de/replicated-from-version' in oldObject.metadata.annotations
          && request.userInfo.username.startsWith('system:serviceaccount:')
          && !(request.userInfo.username in [
          'system:serviceaccount:{{ .Release.Namespace }}:secret-steward',
          'system:serviceaccount:kube-system:generic-garbage-collector',
          'system:serviceaccount:kube-system:namespace-controller'])
{{- else if eq $retentionScope "enrolled" }}
{{- range $group, $_ := include "secret-steward.modes" . | fromJson }}
  - name: retention.{{ $group }}.secret-steward.io
    {{- include "secret-steward.retentionFields" $ | nindent 4 }}
    {{- include "secret-steward.webhookSelectors" (list $ $group "secrets" "") | nindent 4 }}
{{- end }}
{{- end }}
{{- end }}
