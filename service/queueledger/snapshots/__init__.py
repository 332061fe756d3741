"""Snapshots: what the ledger needs, at a close's cut, to go on folding and to close later months.

A close puts its snapshot on the log, after its cut and before its `Close` event. So every copy
of the log from that cut on, in Kafka, the database or an archive, has the snapshot to begin with.
"""
