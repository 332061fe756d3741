apiVersion: v2
name: queueledger
description: Tenant-owned queues and an exact, replayable usage ledger for Volcano clusters
type: application
version: 0.6.1
appVersion: 0.6.1
kubeVersion: ">=1.30.0-0"
keywords: [volcano, queues, chargeback, gpu]
