"""AdmissionReview requests and responses."""

import asyncio
import base64
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from http import HTTPStatus

import msgspec

from queueledger.kube.client import Object

# Our copy of the cluster is normally a few milliseconds behind what a client has just written.
LAG_SECONDS = 0.3
_POLL_SECONDS = 0.02


class ReviewedKind(msgspec.Struct):
    kind: str


class User(msgspec.Struct):
    username: str = ""


class Review(msgspec.Struct, rename="camel"):
    uid: str
    kind: ReviewedKind
    operation: str
    namespace: str = ""
    user_info: User = msgspec.field(default_factory=User)
    object: Object | None = None
    old_object: Object | None = None


@dataclass(frozen=True, slots=True)
class Answer:
    refusal: str = ""
    patch: Sequence[Object] = ()
    """JSON Patch operations."""
    warnings: Sequence[str] = ()
    patience: float = 0
    """How many seconds to keep retrying before refusing, in case our cache is behind."""


ALLOW = Answer()

Handler = Callable[[Review], Awaitable[Answer]]


def annotations_of(holder: Object | None) -> dict[str, str]:
    return (holder or {}).get("metadata", {}).get("annotations") or {}


def set_annotation(review: Review, key: str, value: str | None) -> Answer:
    """None removes it."""
    annotations = dict(annotations_of(review.object))
    if annotations.pop(key, None) == value:
        return ALLOW
    if value:
        annotations[key] = value
    return Answer(patch=[{"op": "add", "path": "/metadata/annotations", "value": annotations}])


class _Envelope(msgspec.Struct):
    request: Review


_decode = msgspec.json.Decoder(_Envelope).decode


async def respond(handler: Handler, body: bytes) -> bytes:
    """Retries a refusal briefly, so that a queue and its Job can be applied in one file."""
    review, began = _decode(body).request, time.monotonic()
    while (answer := await handler(review)).refusal and time.monotonic() - began < answer.patience:
        await asyncio.sleep(_POLL_SECONDS + (time.monotonic() - began) / 4)
    response: Object = {"uid": review.uid, "allowed": not answer.refusal}
    if answer.refusal:
        response["status"] = {"code": HTTPStatus.FORBIDDEN.value, "message": answer.refusal}
    if answer.patch:
        patch = base64.b64encode(msgspec.json.encode(answer.patch)).decode()
        response |= {"patchType": "JSONPatch", "patch": patch}
    if answer.warnings:
        response["warnings"] = answer.warnings
    return msgspec.json.encode(
        {"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response}
    )
