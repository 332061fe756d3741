apiVersion: v2
name: queueledger
description: Tenant-owned queues and an exact, replayable usage ledger for Volcano clusters
type: application
version: 0.7.0
appVersion: 0.7.0
kubeVersion: ">=1.30.0-0"
keywords: [volcano, queues, chargeback, gpu]
