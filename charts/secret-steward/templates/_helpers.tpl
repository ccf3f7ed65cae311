{{/*
Object names are fixed: the server looks up its objects by name, and a cluster needs only one
release.
*/}}

{{- define "secret-steward.selectorLabels" -}}
app.kubernetes.io/name: secret-steward
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "secret-steward.labels" -}}
{{- $labels := include "secret-steward.selectorLabels" . | fromYaml }}
{{- $_ := set $labels "app.kubernetes.io/version" .Chart.AppVersion }}
{{- $_ := set $labels "app.kubernetes.io/managed-by" .Release.Service }}
{{- merge $labels (.Values.commonLabels | default dict) | toYaml }}
{{- end }}

{{/* The metadata of a namespaced object. Takes (list $ NAME). */}}
{{- define "secret-steward.metadata" -}}
{{- $root := first . -}}
name: {{ last . }}
namespace: {{ $root.Release.Namespace | quote }}
labels:
  {{- include "secret-steward.labels" $root | nindent 2 }}
{{- end }}

{{/*
Non-empty if the Kubernetes version is at least VERSION. Takes (list $ VERSION), such as "1.21".
*/}}
{{- define "secret-steward.isKubeVersionAtLeast" -}}
{{- if semverCompare (printf ">=%s.0-0" (last .)) (first .).Capabilities.KubeVersion.Version }}true{{ end }}
{{- end }}

{{/* YAML reads an unquoted `off` as false. */}}
{{- define "secret-steward.defaultMode" -}}
{{ .Values.defaultMode | default "off" }}
{{- end }}

{{/*
Maps each namespace group to its mode, as JSON. Unlabelled namespaces need their own group, because
one selector cannot express "has this value, or lacks the label".
*/}}
{{- define "secret-steward.modes" -}}
{{- $modes := dict "enforce" "enforce" "observe" "observe" }}
{{- if ne (include "secret-steward.defaultMode" .) "off" }}
{{- $_ := set $modes "default" .Values.defaultMode }}
{{- end }}
{{- toJson $modes }}
{{- end }}

{{/* The Secret that the pods mount, unless they issue their own certificate. */}}
{{- define "secret-steward.tlsSecret" -}}
{{- if eq .Values.tls.mode "cert-manager" }}secret-steward-cert-manager{{ else }}{{ .Values.tls.secretName }}{{ end }}
{{- end }}

{{/* The fields that all webhooks share. Takes (list $ PATH). */}}
{{- define "secret-steward.webhookCommonFields" -}}
{{- $root := first . -}}
admissionReviewVersions: [v1]
{{- /* The other reviews can create an Event. */}}
sideEffects: {{ has (last .) (list "/canary" "/retain") | ternary "None" "NoneOnDryRun" }}
matchPolicy: Equivalent
timeoutSeconds: {{ $root.Values.webhook.timeoutSeconds }}
clientConfig:
  {{- if $root.Values.webhook.url }}
  url: {{ print (trimSuffix "/" $root.Values.webhook.url) (last .) | quote }}
  {{- else }}
  service:
    name: secret-steward
    namespace: {{ $root.Release.Namespace | quote }}
    port: {{ $root.Values.webhook.port }}
    path: {{ last . }}
  {{- end }}
  {{- /*
  In the other modes the server or cert-manager writes caBundle, so a rendered value would always
  drift.
  */}}
  {{- if eq $root.Values.tls.mode "secret" }}
  caBundle: {{ b64enc $root.Values.tls.caBundle }}
  {{- end }}
{{- end }}

{{/* The rule for one resource. Takes (list RESOURCE OPERATION...). */}}
{{- define "secret-steward.webhookRule" -}}
rules:
  - apiGroups: [{{ eq (first .) "rolebindings" | ternary "rbac.authorization.k8s.io" "" | quote }}]
    apiVersions: [v1]
    resources: [{{ first . }}]
    operations: [{{ rest . | join ", " }}]
    scope: Namespaced
{{- end }}

{{/* The metadata of both webhook configurations. */}}
{{- define "secret-steward.webhookConfigurationMetadata" -}}
name: secret-steward
labels:
  {{- include "secret-steward.labels" . | nindent 2 }}
annotations:
  {{- /* The settings that `explain` and `status` read. */}}
  {{- $settings := pick .Values.replication "kinds" "cleanupDelay" "holdInUse" "holdAbove" }}
  {{- with .Values.replication.consumerGroups }}
  {{- $_ := set $settings "consumerGroups" . }}
  {{- end }}
  {{- $_ := set $settings "namespace" .Release.Namespace }}
  {{- $_ := set $settings "defaultMode" (include "secret-steward.defaultMode" .) }}
  {{- $_ := set $settings "extraNamespaceTerms" (.Values.webhook.extraNamespaceTerms | default list) }}
  {{- $_ := set $settings "retention" (include "secret-steward.retentionScope" .) }}
  {{- $_ := set $settings "guards" .Values.guards.enabled }}
  {{- $_ := set $settings "keepAnnotations" (.Values.serviceAccounts.keepAnnotations | default list) }}
  {{- $_ := set $settings "replicator" (include "secret-steward.replicatorOverrides" . | fromJson) }}
  {{- /* Commands up to 0.4 read these two. */}}
  {{- $_ := set $settings "allowAll" ((.Values.replicator).allowAll | default false) }}
  {{- $_ := set $settings "excludeNamespaces" ((.Values.replicator).excludeNamespaces | default list) }}
  {{- $_ := set $settings "carryOver" .Values.serviceAccounts.carryOver }}
  {{- with .Values.webhook.annotations }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
  secret-steward.io/settings: {{ toJson $settings | quote }}
{{- if eq .Values.tls.mode "cert-manager" }}
  cert-manager.io/inject-ca-from: {{ .Release.Namespace }}/secret-steward
{{- end }}
{{- end }}

{{/*
The selectors and match conditions of a webhook. Takes (list $ GROUP RESOURCE CONDITION). GROUP is a
key of secret-steward.modes. CONDITION is a CEL expression that selects the relevant writes, or is
empty to select all writes.
*/}}
{{- define "secret-steward.webhookSelectors" -}}
{{- $root := first . -}}
namespaceSelector:
  matchExpressions:
    - key: secret-steward.io/mode
      {{- if eq (index . 1) "default" }}
      operator: DoesNotExist
      {{- else }}
      operator: In
      values: [{{ index . 1 }}]
      {{- end }}
    - key: kubernetes.io/metadata.name
      operator: NotIn
      values: {{ list "kube-system" $root.Release.Namespace | uniq | toJson }}
    {{- with $root.Values.webhook.extraNamespaceTerms }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
{{- if eq (index . 2) "secrets" }}
# Exclude Helm's release Secrets, which are numerous and large.
objectSelector:
  matchExpressions:
    - key: owner
      operator: NotIn
      values: [helm]
{{- end }}
{{- if and (last .) (include "secret-steward.isKubeVersionAtLeast" (list $root "1.28")) }}
{{- /*
A single condition with the rarely decisive term last, because the API server evaluates every
condition on every write.
*/}}
matchConditions:
  - name: concerns-a-rule
    expression: >-
      ({{ last . | nindent 6 | trim }})
      {{- if eq (index . 2) "secrets" }}
      && ![object, oldObject].exists(o, o != null && has(o.type) && o.type == 'helm.sh/release.v1')
      {{- end }}
{{- end }}
{{- end }}

{{/*
CEL: the old or the new object has one of the given annotations. The expression is unrolled, because
a CEL loop is slower.
*/}}
{{- define "secret-steward.hasAnnotation" -}}
{{- range $index, $object := list "object" "oldObject" }}
{{- if $index }}
|| {{ end }}({{ $object }} != null && has({{ $object }}.metadata.annotations) && (
{{- range $index, $key := $ }}
{{ if $index }}|| {{ end }}'{{ $key }}' in {{ $object }}.metadata.annotations
{{- end }}))
{{- end }}
{{- end }}

{{/*
CEL: the update removes or empties a data key. Each key lookup is linear in the size of the map, so
an update of a Secret with more than 100 keys always matches.
*/}}
{{- define "secret-steward.removesDataKey" -}}
has(oldObject.data) && (size(oldObject.data) > 100 || !has(object.data) || oldObject.data.exists(key,
!(key in object.data) || (object.data[key] != oldObject.data[key] && (object.data[key] == '' || object.data[key] == null))))
{{- end }}

{{/* The flags of `serve` that configure its features, one per line. */}}
{{- define "secret-steward.serveFlags" -}}
{{- $replication := .Values.replication -}}
--namespace={{ .Release.Namespace }}
{{- with without (list (include "secret-steward.defaultMode" .)) "off" }}
--default-mode={{ first . }}
{{- end }}
{{- with .Values.webhook.extraNamespaceTerms }}
--extra-namespace-terms={{ toJson . }}
{{- end }}
--replication-kinds={{ join "," $replication.kinds }}
--consumer-groups={{ join "," ($replication.consumerGroups | default list) }}
--cleanup-delay={{ $replication.cleanupDelay }}
--hold-in-use={{ required "replication.holdInUse must be always or never" $replication.holdInUse }}
{{- if include "secret-steward.hasHoldAbove" . }}
--hold-above={{ int $replication.holdAbove }}
{{- end }}
--retention={{ include "secret-steward.retentionScope" . }}
{{- if not $replication.resync }}
--no-resync
{{- end }}
{{- if not .Values.serviceAccounts.carryOver }}
--no-carry-over
{{- end }}
{{- if not (include "secret-steward.discoversReplicator" .) }}
--no-replicator-discovery
{{- end }}
{{- range $name, $value := include "secret-steward.replicatorOverrides" . | fromJson }}
--replicator-{{ kebabcase $name }}={{ kindIs "slice" $value | ternary (join "," $value) $value }}
{{- end }}
{{- with .Values.serviceAccounts.keepAnnotations }}
--keep-annotations={{ join "," . }}
{{- end }}
--stale-pods={{ .Values.stalePods.action }}
--canary-interval={{ ternary .Values.canary.interval "0" .Values.canary.enabled }}
{{- end }}

{{/* As JSON, the replicator.* values that aren't null. `false` and `[]` are overrides too. */}}
{{- define "secret-steward.replicatorOverrides" -}}
{{- $overrides := dict }}
{{- range $name, $value := .Values.replicator }}
{{- if not (kindIs "invalid" $value) }}{{ $_ := set $overrides $name $value }}{{ end }}
{{- end }}
{{- toJson $overrides }}
{{- end }}

{{/* Non-empty if a feature depends on the replicator's configuration. */}}
{{- define "secret-steward.discoversReplicator" -}}
{{- if or .Values.replication.kinds .Values.guards.enabled }}true{{ end }}
{{- end }}

{{/* As JSON, the kinds whose copies the replicator may not delete. */}}
{{- define "secret-steward.retainedKinds" -}}
{{ without (.Values.replication.kinds | default list) "rolebindings" | toJson }}
{{- end }}

{{/*
The namespaces in which the replicator's deletes of copies are reviewed: all, enrolled or off. Before
Kubernetes 1.28, a webhook for all namespaces would receive every delete in the cluster.
*/}}
{{- define "secret-steward.retentionScope" -}}
{{- if or (eq (toString .Values.replication.holdInUse) "never") (eq (include "secret-steward.retainedKinds" .) "[]") -}}
off
{{- else if include "secret-steward.isKubeVersionAtLeast" (list . "1.28") -}}
all
{{- else -}}
enrolled
{{- end }}
{{- end }}

{{/* Non-empty if replication.holdAbove is set, even to 0. */}}
{{- define "secret-steward.hasHoldAbove" -}}
{{- if not (kindIs "invalid" .Values.replication.holdAbove) }}true{{ end }}
{{- end }}

{{/* The RBAC rules for listing the consumers of a Secret. */}}
{{- define "secret-steward.consumerRbacRules" -}}
- apiGroups: [""]
  resources: [persistentvolumes, pods, replicationcontrollers, serviceaccounts, services]
  verbs: [list]
- apiGroups: [apps]
  resources: [daemonsets, deployments, replicasets, statefulsets]
  verbs: [list]
- apiGroups: [batch]
  resources: [cronjobs, jobs]
  verbs: [list]
- apiGroups: [networking.k8s.io]
  resources: [ingresses]
  verbs: [list]
- apiGroups: [gateway.networking.k8s.io]
  resources: [backendtlspolicies, gateways, listenersets]
  verbs: [list]
- apiGroups: [rbac.authorization.k8s.io]
  resources: [roles]
  verbs: [list]
- apiGroups: [storage.k8s.io]
  resources: [storageclasses]
  verbs: [list]
{{- if and .Values.replication.kinds .Values.replication.consumerGroups }}
- apiGroups: {{ toJson .Values.replication.consumerGroups }}
  resources: ["*"]
  verbs: [list]
{{- end }}
{{- end }}
