"""The annotations in which admission names the user who changed or deleted an object.

The policies in the chart's `files/authors` spell them too.
"""

CHANGED_BY = "queueledger.io/changed-by"
"""`<user>@<the resourceVersion that the write replaced, or 0>`, so it differs with each write."""
DELETED_BY = "queueledger.io/deleted-by"
