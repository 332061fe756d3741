"""The opening: what a ledger begins with once its early events have expired.

Such a ledger is the snapshot of a close, the events after that close's cut, and the opening, which
carries forward the totals of the expired holdings and the signed statements. An `Expiry` event on
the log signs the opening's hash.
"""
