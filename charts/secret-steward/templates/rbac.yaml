{{- $isSelfManagedTls := eq .Values.tls.mode "self" -}}
{{- $evictsPods := eq .Values.stalePods.action "evict" -}}
{{- $resyncEnabled := .Values.replication.resync -}}
{{- $discoversReplicator := include "secret-steward.discoversReplicator" . -}}
{{- if .Values.rbac.create }}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: secret-steward
  labels:
    {{- include "secret-steward.labels" . | nindent 4 }}
rules:
  {{- if or .Values.guards.enabled .Values.serviceAccounts.carryOver }}
  # Check whether a removed entry's Secret is generated, and verify the UID in a review.
  - apiGroups: [""]
    resources: [secrets, serviceaccounts]
    verbs: [get]
  {{- end }}
  {{- with .Values.replication.kinds }}
  # Cleanup: find sources and copies, delete dropped copies, and set `resync` on a source.
  {{- with without . "rolebindings" }}
  - apiGroups: [""]
    resources: {{ toJson . }}
    verbs: [get, list, watch, delete{{ if $resyncEnabled }}, patch{{ end }}]
  {{- end }}
  {{- if has "rolebindings" . }}
  # No patch: it also requires `bind`, which would let secret-steward grant itself any role.
  - apiGroups: [rbac.authorization.k8s.io]
    resources: [rolebindings]
    verbs: [get, list, watch, delete]
  {{- end }}
  - apiGroups: [""]
    resources: [namespaces]
    verbs: [list, watch]
  # Skip the Events that were published before a restart.
  - apiGroups: [""]
    resources: [events]
    verbs: [list]
  {{- end }}
  {{- if .Values.guards.enabled }}
  # Guards: list a ServiceAccount's tokens, detect a terminating namespace, and verify the UID in a
  # review.
  - apiGroups: [""]
    resources: [secrets]
    verbs: [list]
  - apiGroups: [""]
    resources: [configmaps, namespaces]
    verbs: [get]
  {{- end }}
  {{- $holdsNeedConsumers := or (ne (toString .Values.replication.holdInUse) "never") (include "secret-steward.hasHoldAbove" .) }}
  {{- if or .Values.guards.enabled (and .Values.replication.kinds $holdsNeedConsumers) }}
  # Guards and holds: list the consumers of a Secret.
  {{- include "secret-steward.consumerRbacRules" . | nindent 2 }}
  {{- end }}
  {{- if $discoversReplicator }}
  # Discovery: find the replicator's Deployment, and verify it by its ServiceAccount's permissions.
  - apiGroups: [apps]
    resources: [deployments]
    verbs: [list, watch]
  - apiGroups: [authorization.k8s.io]
    resources: [subjectaccessreviews]
    verbs: [create]
  {{- end }}
  {{- if ne .Values.stalePods.action "none" }}
  # Detect and report stale pods.
  - apiGroups: [""]
    resources: [namespaces, pods, secrets, serviceaccounts]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [secrets, serviceaccounts]
    verbs: [get]
  {{- end }}
  {{- if $evictsPods }}
  # Eviction: check that the pod would be replaced with the same revision.
  - apiGroups: [""]
    resources: [namespaces, pods, replicationcontrollers]
    verbs: [get]
  - apiGroups: [apps]
    resources: [daemonsets, replicasets, statefulsets]
    verbs: [get]
  - apiGroups: [""]
    resources: [pods/eviction]
    verbs: [create]
  {{- end }}
  # Create Events, and update the count of repeated Events.
  - apiGroups: [""]
    resources: [events]
    verbs: [create, patch]
  {{- if $isSelfManagedTls }}
  # Keep caBundle current.
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations, validatingwebhookconfigurations]
    resourceNames: [secret-steward]
    verbs: [get, list, watch, patch]
  {{- else if .Values.canary.enabled }}
  # Diagnose a failed canary check.
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations]
    resourceNames: [secret-steward]
    verbs: [get]
  {{- end }}
{{- $roles := list "ClusterRole" }}
{{- if or $isSelfManagedTls $evictsPods .Values.canary.enabled $discoversReplicator }}
{{- $roles = append $roles "Role" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "secret-steward.metadata" (list . "secret-steward") | nindent 2 }}
rules:
  {{- if $isSelfManagedTls }}
  # The Secret is created by server-side apply, the only way to limit `create` by resourceNames.
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [secret-steward-tls]
    verbs: [get, list, watch, create, patch, update]
  {{- end }}
  {{- if .Values.replication.kinds }}
  # The cleanup's inventories. Their names cannot be known in advance.
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [get, list, watch, create, update, delete]
  {{- end }}
  {{- if $discoversReplicator }}
  # Publish the replicator's configuration, owned by the canary's ConfigMap. With the admission
  # plugin OwnerReferencesPermissionEnforcement, changing an owner reference requires `delete`.
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [secret-steward-replicator]
    verbs: [list, watch, create, patch, update, delete]
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [secret-steward-canary]
    verbs: [list]
  {{- end }}
  {{- if .Values.canary.enabled }}
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [secret-steward-canary]
    verbs: [patch]
  {{- end }}
  {{- if $evictsPods }}
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [secret-steward-evictions]
    verbs: [get, patch]
  {{- end }}
{{- end }}
{{- range $roles }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ . }}Binding
metadata:
  name: secret-steward
  {{- if eq . "Role" }}
  namespace: {{ $.Release.Namespace | quote }}
  {{- end }}
  labels:
    {{- include "secret-steward.labels" $ | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: {{ . }}
  name: secret-steward
subjects:
  - kind: ServiceAccount
    name: secret-steward
    namespace: {{ $.Release.Namespace | quote }}
{{- end }}
{{- end }}
