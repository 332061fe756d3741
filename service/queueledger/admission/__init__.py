"""The admission webhooks. They need only the API server."""

from queueledger.admission.service import run_admission

__all__ = ["run_admission"]
