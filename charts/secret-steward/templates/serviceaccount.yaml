apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "secret-steward.metadata" (list . "secret-steward") | nindent 2 }}
  {{- with .Values.serviceAccount.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
