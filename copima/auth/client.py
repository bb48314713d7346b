"""Single requests to GitLab outside a crawl."""

from collections.abc import Mapping
from typing import Any

from copima.config.options import Options
from copima.config.secrets import redact_body, register_secrets
from copima.exceptions import UsageError
from copima.gitlab.http import GRAPHQL_PATH, ApiRequest, ApiResponse
from copima.network.client import send_request
from copima.network.connection import ConnectionConfig
from copima.network.origin import GITLAB, ResponseVerifier, raise_for_gateway

DEFAULT_TIMEOUT_SECONDS = 60
SECRET_FORM_FIELDS = ("refresh_token", "client_secret", "token", "code", "code_verifier", "device_code")


class GitLabClient:
    """Each method sends one request, without retries or redirects, and raises NetworkError if no response arrives."""

    def __init__(self, host: str, options: Options, timeout_seconds: float = DEFAULT_TIMEOUT_SECONDS) -> None:
        self.host = host
        self.connection = ConnectionConfig.from_options(options, host)
        self._timeout_seconds = min(options.timeout, timeout_seconds)
        self._verifier = ResponseVerifier(GITLAB)

    def fetch_path(self, path: str, token: str) -> ApiResponse:
        return self._send_request(path, token)

    def send_query(self, query: str, token: str) -> ApiResponse:
        return self._send_request(GRAPHQL_PATH, token, json={"query": query})

    def post_form(self, path: str, form: Mapping[str, str]) -> ApiResponse:
        register_secrets(*map(form.get, SECRET_FORM_FIELDS))
        return self._send_request(path, "", form={name: value for name, value in form.items() if value})

    def raise_unless_gitlab(self, response: ApiResponse) -> None:
        """Raise UsageError unless `response` is a result or a client error from GitLab itself."""
        raise_for_gateway(GITLAB, self.connection, self.host, response)
        if response.status >= 500 or response.status == 429:
            raise UsageError(f"{self.host} is down or overloaded (HTTP {response.status}). Try again later.")
        if response.error or response.status == 404 or not isinstance(response.data, dict):
            raise UsageError(
                f"{self.host} does not respond like a GitLab ({response.error or response.message}). "
                "Check the URL, and whether GitLab is installed under a path such as /gitlab."
            )

    def _send_request(self, path: str, token: str, **content: Any) -> ApiResponse:
        url = self.host + path
        headers = self.connection.get_secret_headers(url, token)
        response = send_request(self.connection, url, timeout_seconds=self._timeout_seconds, headers=headers, **content)
        # An error page may echo the request. A successful response may contain the tokens that were requested.
        body = response.body if response.status == 200 else redact_body(response.body)
        if response.status == 200 and not body and path == "/oauth/revoke":  # RFC 7009 allows an empty body
            body = b"{}"
        request = ApiRequest(path, content.get("json"))
        return self._verifier.parse_response(request, response.status, body, response.headers, 0)[0]


def get_fields(response: ApiResponse) -> dict[str, object]:
    return response.data if isinstance(response.data, dict) else {}
