"""The client's side of the Kubernetes API server: finding our API there, and logging in."""

import asyncio
import ssl
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http import HTTPStatus
from typing import Any

import httpx

from queueledger.domain.errors import InputError, QueueledgerError
from queueledger.domain.urls import is_loopback
from queueledger.kube.credentials import Credentials, Refresher
from queueledger.kube.logins import ROLE, ApiLocation, LoginToken
from queueledger.kube.resources import CLUSTER_ROLES, LOGINS, SELF_REVIEWS

_REQUEST_SECONDS = 30
_LOGIN_ATTEMPTS = 8
_REFRESHING = threading.Lock()


class ApiServer:
    """`token` replaces the kubeconfig's user."""

    def __init__(self, credentials: Credentials, token: str | None) -> None:
        self._credentials, self._token = credentials, token
        self.url = str(credentials.host)
        self.name = str(credentials.context or "this pod's cluster")
        # Not even on loopback, where any user of the host may be listening.
        if token and not self.url.startswith("https://"):
            raise InputError(f"{self.name} is plain HTTP, so your token was not sent")

    def connect(self) -> httpx.Client:
        """With the credentials of this moment, since a plugin's token or certificate expires."""
        given = self._credentials
        with _REFRESHING:
            if self._token:
                headers = [("Authorization", f"Bearer {self._token.strip()}")]
            else:
                token = asyncio.run(given.get_api_key_with_prefix("BearerToken"))
                headers = given.impersonation()
                headers += [("Authorization", token.strip())] if token else []
            tls = self._tls_context()

        def name_the_server(request: httpx.Request) -> None:
            if given.tls_server_name:
                request.extensions["sni_hostname"] = given.tls_server_name

        return httpx.Client(
            base_url=self.url,
            headers=[(name, value.encode()) for name, value in headers],  # type: ignore[arg-type]
            verify=tls,
            proxy=given.proxy,
            # As in kubectl, HTTPS_PROXY does not apply to loopback.
            trust_env=not is_loopback(httpx.URL(self.url).host),
            timeout=httpx.Timeout(_REQUEST_SECONDS, connect=10),
            event_hooks={"request": [name_the_server]},
        )

    def locate(self) -> ApiLocation:
        with self.connect() as http:
            answer = self._ask(http, "GET", CLUSTER_ROLES.path(name=ROLE))
        if answer.status_code in (HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND):
            raise QueueledgerError(f"queueledger 0.3 or later is not installed in {self.name}")
        location = ApiLocation.of(self._body(answer))
        if not (location.service or location.url):
            raise QueueledgerError(f'the ClusterRole "{ROLE}" in {self.name} has no address')
        return location

    @contextmanager
    def login(self) -> Iterator[str]:
        """A token that our API accepts as this user's, for five minutes at most."""
        if self._token:
            yield self._token.strip()
            return
        with self.connect() as http:
            review = self._ask(http, "POST", SELF_REVIEWS.path(), {})
        with self.connect() as http:  # A refusal above has renewed the credentials.
            if review.status_code == HTTPStatus.UNAUTHORIZED:
                review = self._ask(http, "POST", SELF_REVIEWS.path(), {})
            token, uid = self._create_login(http, self._body(review)["status"]["userInfo"])
            try:
                yield token.text
            finally:
                # One that is left behind expires, and is replaced when its name is needed.
                with suppress(QueueledgerError):
                    only = {"preconditions": {"uid": uid}}
                    self._ask(http, "DELETE", LOGINS.path(name=token.name), only)

    def _create_login(self, http: httpx.Client, user: dict[str, Any]) -> tuple[LoginToken, str]:
        """Returns the Login's UID too."""
        for attempt in range(_LOGIN_ATTEMPTS):
            token = LoginToken.new(user["username"])
            # A name that is taken may be another command's, unless most names are taken.
            if attempt >= _LOGIN_ATTEMPTS // 2:
                self._ask(http, "DELETE", LOGINS.path(name=token.name))
            answer = self._ask(http, "POST", LOGINS.path(), token.login(user))
            if answer.status_code != HTTPStatus.CONFLICT:
                break
        return token, self._body(answer)["metadata"]["uid"]

    def _ask(
        self, http: httpx.Client, method: str, path: str, body: object = None
    ) -> httpx.Response:
        try:
            answer = http.request(method, path, json=body)
        except httpx.HTTPError as error:
            raise QueueledgerError(f"no answer from {self.name} ({error})") from error
        refresher = self._credentials.refresh_api_key_hook
        if answer.status_code == HTTPStatus.UNAUTHORIZED and isinstance(refresher, Refresher):
            with _REFRESHING:
                asyncio.run(refresher.after_refusal())
        return answer

    def _body(self, answer: httpx.Response) -> Any:
        if answer.is_success:
            with suppress(ValueError):
                return answer.json()
        raise QueueledgerError(f"{self.name} answered {status_of(answer)}")

    def _tls_context(self) -> ssl.SSLContext:
        given = self._credentials
        try:
            context = ssl.create_default_context(cafile=given.ssl_ca_cert)
            if given.cert_file and not self._token:
                context.load_cert_chain(given.cert_file, given.key_file)
        except OSError as error:
            raise QueueledgerError(f"unusable certificates for {self.name}: {error}") from None
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
        if not given.verify_ssl:
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        return context


def status_of(answer: httpx.Response) -> str:
    """The code and the message of an API server's error."""
    with suppress(ValueError, KeyError, TypeError):
        return f"{answer.status_code}: {answer.json()['message']}"
    return f"{answer.status_code} {answer.reason_phrase}"
