"""The production collector, projector and queue reconciler, run on virtual time under faults."""
