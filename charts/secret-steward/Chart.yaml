apiVersion: v2
name: secret-steward
description: Keeps track of credentials when Kubernetes objects are replaced or edited
type: application
version: 0.6.0
appVersion: 0.6.0
kubeVersion: ">=1.18.0-0"
keywords: [admission-webhook, secrets, serviceaccount]
annotations:
  artifacthub.io/license: Apache-2.0
