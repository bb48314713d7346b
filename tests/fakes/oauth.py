"""GitLab's OAuth2 provider, as an intercept of the fake GitLab: the authorization code, device and refresh grants.

    oauth = gitlab.intercept = OAuthProvider(gitlab.world, max_uses=25)
    token, refresh_token = oauth.issue_tokens()

A test's own intercept can call `oauth(call)` and then return or discard the reply.
"""

import hashlib
import secrets
from base64 import urlsafe_b64encode
from dataclasses import dataclass, field
from urllib.parse import parse_qsl, urlencode, urlsplit

from copima.demo import FakeResponse, World

CLIENT_ID = "demo-application"
DEVICE_GRANT_TYPE = "urn:ietf:params:oauth:grant-type:device_code"
EXPIRED_MESSAGE = "Token is expired. You can either do re-authorization or token refresh."
REVOKED_MESSAGE = "Token was revoked. You have to re-authorize from the user."
CONSENT_PAGE = """<!doctype html><title>Authorize</title><h1>Let this application read your data?</h1>
<form method="post"><button name="choice" value="authorize">Authorize</button>
<button name="choice" value="deny">Deny</button></form>"""


@dataclass
class Grant:
    refresh_token: str
    issued_at: float
    use_count: int = 0
    is_revoked: bool = False


@dataclass
class OAuthProvider:
    world: World
    max_uses: int = 0  # the number of requests after which an access token expires; 0 means no limit
    expires_in: float = 7200
    client_secret: str = ""
    redirect_uri: str = "http://127.0.0.1/callback"
    interval: float = 5
    is_device_grant_enabled: bool = True
    refresh_count: int = 0
    invalid_refresh_count: int = 0  # refresh requests with a used or revoked token
    grants: dict = field(default_factory=dict)  # by access token
    # By user code: "authorization_pending" until the user acts, then "approved" or the error code to respond with.
    device_states: dict = field(default_factory=dict)
    _authorization_requests: dict = field(default_factory=dict)  # by authorization code
    _user_codes: dict = field(default_factory=dict)  # by device code

    def issue_tokens(self):
        token, grant = secrets.token_hex(32), Grant(secrets.token_hex(32), self.world.clock.get_time())
        self.grants[token], self.world.tokens[token] = grant, self.world.user
        return token, grant.refresh_token

    def expire_tokens(self):
        self.world.clock.advance_time(self.expires_in)

    def __call__(self, call):
        form = dict(parse_qsl(call.body.decode())) if call.path.startswith("/oauth/") else {}
        if call.path == "/oauth/authorize":
            return self._handle_authorization(call.params, form.get("choice"))
        if call.method == "POST" and call.path.startswith("/oauth/"):
            if (form.get("client_id"), form.get("client_secret", "")) != (CLIENT_ID, self.client_secret):
                return _create_error("invalid_client", 401)
            return self._handle_form(call, form)
        grant = self.grants.get(call.token or "")
        return self._handle_api_request(call, grant) if grant else None

    def _get_remaining_seconds(self, grant):
        return grant.issued_at + self.expires_in - self.world.clock.get_time()

    def _handle_api_request(self, call, grant):
        grant.use_count += 1
        is_expired = self._get_remaining_seconds(grant) <= 0 or 0 < self.max_uses < grant.use_count
        if is_expired or grant.is_revoked:
            if call.is_graphql:
                return FakeResponse(401, {"errors": [{"message": "Invalid token"}]})
            description = EXPIRED_MESSAGE if is_expired else REVOKED_MESSAGE
            return FakeResponse(401, {"error": "invalid_token", "error_description": description})
        if call.path == "/oauth/token/info":
            return FakeResponse(200, {"scope": ["read_api"], "expires_in": int(self._get_remaining_seconds(grant))})
        if call.path == "/api/v4/personal_access_tokens/self":
            return FakeResponse(400, {"message": "400 Bad request"})
        return None

    def _handle_authorization(self, parameters, choice):
        has_registered_uri = _normalize_uri(parameters.get("redirect_uri", "")) == _normalize_uri(self.redirect_uri)
        if parameters.get("client_id") != CLIENT_ID or not has_registered_uri:
            return FakeResponse(400, "<h1>The application or its redirect URI is not valid.</h1>")
        if not choice:
            return FakeResponse(200, CONSENT_PAGE)
        result = {"error": "access_denied"}
        if choice == "authorize":
            result = {"code": secrets.token_hex(32)}
            self._authorization_requests[result["code"]] = parameters
        query = urlencode(result | {"state": parameters.get("state", "")})
        return FakeResponse(302, "", {"Location": f"{parameters['redirect_uri']}?{query}"})

    def _handle_form(self, call, form):
        match call.path, form.get("grant_type"):
            case "/oauth/authorize_device", _:
                return self._authorize_device(call)
            case "/oauth/revoke", _:
                return self._revoke_token(form.get("token"))
            case "/oauth/token", "authorization_code":
                return self._redeem_code(form)
            case "/oauth/token", "refresh_token":
                return self._refresh_tokens(form.get("refresh_token"))
            case "/oauth/token", grant_type if grant_type == DEVICE_GRANT_TYPE:
                state = self.device_states.get(self._user_codes.get(form.get("device_code")), "invalid_grant")
                return self._create_token_reply() if state == "approved" else _create_error(state)
        return _create_error("unsupported_grant_type")

    def _revoke_token(self, token):
        """Like Doorkeeper, ignore an expired access token and respond with 200 in every case."""
        for access_token, grant in self.grants.items():
            if token == grant.refresh_token or (token == access_token and self._get_remaining_seconds(grant) > 0):
                grant.is_revoked = True
        return FakeResponse(200, {})

    def _authorize_device(self, call):
        if not self.is_device_grant_enabled:
            return _create_error("access_denied")
        device_code, user_code = secrets.token_hex(32), secrets.token_hex(4).upper()
        self._user_codes[device_code], self.device_states[user_code] = user_code, "authorization_pending"
        codes = {"device_code": device_code, "user_code": user_code, "interval": self.interval}
        return FakeResponse(200, codes | {"verification_uri": f"{call.base_url}/oauth/device", "expires_in": 300})

    def _redeem_code(self, form):
        parameters, verifier = self._authorization_requests.pop(form.get("code"), {}), form.get("code_verifier", "")
        challenge = urlsafe_b64encode(hashlib.sha256(verifier.encode()).digest()).rstrip(b"=").decode()
        expected = {"code_challenge": challenge, "code_challenge_method": "S256", "scope": "read_api"}
        expected["redirect_uri"] = form.get("redirect_uri", "")
        is_valid = 43 <= len(verifier) <= 128 and expected.items() <= parameters.items()
        return self._create_token_reply() if is_valid else _create_error("invalid_grant")

    def _refresh_tokens(self, refresh_token):
        grant = next((grant for grant in self.grants.values() if grant.refresh_token == refresh_token), None)
        if not grant or grant.is_revoked:
            self.invalid_refresh_count += 1
            return _create_error("invalid_grant")
        grant.is_revoked = True
        self.refresh_count += 1
        return self._create_token_reply()

    def _create_token_reply(self):
        token, refresh_token = self.issue_tokens()
        metadata = {"token_type": "Bearer", "expires_in": self.expires_in, "scope": "read_api"}
        return FakeResponse(200, {"access_token": token, "refresh_token": refresh_token, **metadata})


def _normalize_uri(uri):
    """Return the parts that must match. The port is ignored for a loopback IP address only."""
    url = urlsplit(uri)
    return url.scheme, url.hostname, url.path, None if url.hostname in ("127.0.0.1", "::1") else url.port


def _create_error(code, status=400):
    return FakeResponse(status, {"error": code})
