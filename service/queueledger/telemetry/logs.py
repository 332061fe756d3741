"""Logging as text or JSON, with secrets redacted."""

import json
import logging
import re
from collections.abc import Iterable
from datetime import UTC, datetime

from opentelemetry import trace

_CREDENTIALS = re.compile(r"(://[^\s:/@]*:)[^\s@]+(?=@)|(\bBearer |\bpassword=)[^\s&'\"]+")
# Redacting a shorter secret would reveal it wherever it also occurs as an ordinary word.
_SHORTEST_SECRET = 12


def configure_logging(level: str, as_json: bool = False, secrets: Iterable[str] = ()) -> None:
    """Set up logging.

    `level` applies only to queueledger's loggers, because libraries log request bodies and
    credentials at DEBUG.
    """
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(as_json, secrets))
    logging.basicConfig(handlers=[handler], level=logging.WARNING)
    logging.captureWarnings(True)
    logging.getLogger("queueledger").setLevel(level.upper())
    # These libraries log every retry. We log the final failure ourselves.
    for library in ("aiokafka", "kubernetes_asyncio"):
        logging.getLogger(library).setLevel(logging.CRITICAL)


def redacted(text: str, secrets: Iterable[str] = ()) -> str:
    """Remove secrets from `text`. This is a safety net: our own messages should contain none."""
    for secret in secrets:
        if len(secret) >= _SHORTEST_SECRET:
            text = text.replace(secret, "***")
    return _CREDENTIALS.sub(lambda match: f"{match[1] or match[2]}***", text)


class _Formatter(logging.Formatter):
    def __init__(self, as_json: bool, secrets: Iterable[str]) -> None:
        super().__init__("%(asctime)s %(levelname)s %(message)s")
        self._as_json = as_json
        self._secrets = tuple(secrets)

    def format(self, record: logging.LogRecord) -> str:
        if not self._as_json:
            return redacted(super().format(record), self._secrets)
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname,
            "logger": record.name,
            "message": redacted(record.getMessage(), self._secrets),
        }
        if record.exc_info:
            line["exception"] = redacted(self.formatException(record.exc_info), self._secrets)
        if (span := trace.get_current_span().get_span_context()).is_valid:
            line["trace_id"] = trace.format_trace_id(span.trace_id)
            line["span_id"] = trace.format_span_id(span.span_id)
        return json.dumps(line)
