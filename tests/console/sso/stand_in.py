"""An OpenID provider that issues whatever token a test asks for, which no real one would."""

import asyncio
import base64
import hashlib
import secrets
import ssl
import time

from aiohttp import web
from joserfc import jwt
from joserfc.jwk import KeySet, RSAKey
from yarl import URL

from queueledger.embedded.process import LOOPBACK, free_port

CLIENT_ID = "ledger-console"
CLIENT_SECRET = "a-secret-that-no-log-may-have"


def new_key(kid):
    return RSAKey.generate_key(2048, {"kid": kid})


class StandInProvider:
    """It signs in the user of `claims` without asking. Claims that are None are left out."""

    def __init__(self, tls):
        self._tls, self._port = tls, free_port()
        # Another site than the console's 127.0.0.1, so that SameSite applies.
        self.issuer = f"https://localhost:{self._port}"
        self.key = new_key("first")
        self.answering = asyncio.Event()
        self._codes = {}
        self.reset()

    def reset(self):
        self.claims, self.metadata, self.sign = {}, {}, self.signed
        self.answering.set()

    async def __aenter__(self):
        await self.start()
        return self

    async def __aexit__(self, *_):
        await self.stop()

    async def start(self):
        app = web.Application()
        app.router.add_get("/.well-known/openid-configuration", self._discovery)
        app.router.add_get("/keys", self._keys)
        app.router.add_get("/authorize", self._authorize)
        app.router.add_post("/token", self._token)
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        context.load_cert_chain(self._tls.certificate, self._tls.key)
        self._runner = web.AppRunner(app, shutdown_timeout=0.1)
        await self._runner.setup()
        await web.TCPSite(self._runner, LOOPBACK, self._port, ssl_context=context).start()

    async def stop(self):
        await self._runner.cleanup()

    def token_claims(self, **claims):
        now = int(time.time())
        usual = {"iss": self.issuer, "aud": CLIENT_ID, "sub": "17", "iat": now, "exp": now + 300}
        usual |= {"email": "ann@example.com", "email_verified": True, "groups": ["vision"]}
        return {name: value for name, value in (usual | claims).items() if value is not None}

    def signed(self, claims, key=None):
        key = key or self.key
        return jwt.encode({"alg": "RS256", "kid": key.kid}, claims, key)

    async def _discovery(self, _request):
        await self.answering.wait()
        metadata = {
            "issuer": self.issuer,
            "authorization_endpoint": f"{self.issuer}/authorize",
            "token_endpoint": f"{self.issuer}/token",
            "jwks_uri": f"{self.issuer}/keys",
            "id_token_signing_alg_values_supported": ["RS256", "none"],
        }
        return web.json_response(metadata | self.metadata)

    async def _keys(self, _request):
        return web.json_response(KeySet([self.key]).as_dict(private=False))

    async def _authorize(self, request):
        asked, code = request.query, secrets.token_hex()
        assert (asked["response_type"], asked["code_challenge_method"]) == ("code", "S256")
        assert asked["scope"] == "openid email profile"
        self._codes[code] = asked
        raise web.HTTPFound(URL(asked["redirect_uri"]).with_query(code=code, state=asked["state"]))

    async def _token(self, request):
        form = await request.post()
        login = base64.b64encode(f"{CLIENT_ID}:{CLIENT_SECRET}".encode()).decode()
        assert request.headers["Authorization"] == f"Basic {login}"
        digest = hashlib.sha256(form["code_verifier"].encode()).digest()
        asked = self._codes.pop(form["code"], {})
        if asked.get("code_challenge") != base64.urlsafe_b64encode(digest).decode().rstrip("="):
            quoted = f"no such code for the client with the secret {CLIENT_SECRET}"
            refusal = {"error": "invalid_grant", "error_description": quoted}
            return web.json_response(refusal, status=400)
        assert form["redirect_uri"] == asked["redirect_uri"]
        token = self.sign(self.token_claims(**{"nonce": asked["nonce"]} | self.claims))
        return web.json_response({"access_token": "a", "token_type": "Bearer", "id_token": token})
