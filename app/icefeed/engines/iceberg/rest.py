"""pyiceberg's client of a REST catalog, made to treat the catalog as Java's client does."""

import base64
import json
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import requests
from pydantic import Field
from pyiceberg.catalog.rest import Endpoints, RestCatalog, TableResponse
from pyiceberg.catalog.rest.auth import AuthManager, NoopAuthManager
from pyiceberg.catalog.rest.response import TokenResponse, _handle_non_200_response
from pyiceberg.catalog.rest.scan_planning import StorageCredential
from pyiceberg.table import Table
from pyiceberg.typedef import IcebergBaseModel
from typing_extensions import override

from icefeed.engines.iceberg.failures import is_transient
from icefeed.engines.iceberg.file_io import StoreIO
from icefeed.engines.iceberg.renewal import KeyRequest, are_handed_out
from icefeed.logs import hide_secrets, log

_TIMEOUT_SECONDS = (10, 60)
_ACCESS_TOKEN = "urn:ietf:params:oauth:token-type:access_token"
_TOKEN_EXCHANGE = "urn:ietf:params:oauth:grant-type:token-exchange"
_ASSUMED_LIFE_SECONDS = 3600
_SHORTEST_PAUSE_SECONDS = 0.5
_LONGEST_PAUSE_SECONDS = 24 * 3600


class _StorageReply(IcebergBaseModel):
    """A reply that holds a table, less the metadata, which pyiceberg cannot always parse."""

    config: dict[str, str] = Field(default_factory=dict)
    credentials: list[StorageCredential] = Field(alias="storage-credentials", default_factory=list)


class RestClient(RestCatalog):
    """A REST client that has timeouts, renews its token, and uses icefeed's stores."""

    def __init__(self, name: str, **properties: str) -> None:
        self._token: RenewedToken | None = None
        super().__init__(name, **properties)
        # The server may ask for `refs`. Java then fetches other snapshots as it needs them, while
        # pyiceberg would take them not to exist.
        self.properties["snapshot-loading-mode"] = "all"

    def keep_token_renewed(self) -> None:
        """Exchanges the `token`, if there is one, for new ones until the client is closed."""
        if self._token:
            self._token.start(self._exchange)

    def storage_properties(self, table: tuple[str, ...], place: str) -> dict[str, str]:
        """Loads the table, and returns the properties by which its files in a place are reached.

        The protocol has a request for the keys alone, but not every catalog answers it.
        """
        url = self.url(Endpoints.load_table, **self._split_identifier_for_path(table))
        response = self._session.get(url, params={"snapshots": "refs"})
        try:
            response.raise_for_status()
        except requests.HTTPError as error:
            _handle_non_200_response(error, {})
        reply = _StorageReply.model_validate_json(response.text)
        keys = self._resolve_storage_credentials(reply.credentials, place)
        return {**self.properties, **reply.config, **keys}

    @override
    def close(self) -> None:
        if self._token:
            self._token.stop()

    @override
    def _create_legacy_oauth2_auth_manager(self, session: Any) -> AuthManager:
        """Prepares a new session, and chooses how its requests are authenticated."""
        # Without a limit, a server that goes silent would hold the job for ever.
        session.request = partial(session.request, timeout=_TIMEOUT_SECONDS)
        if "credential" in self.properties:
            return super()._create_legacy_oauth2_auth_manager(session)
        if token := self.properties.get("token"):
            self._token = RenewedToken(token)
            return self._token
        return NoopAuthManager()

    @override
    def _load_file_io(self, properties: Any = None, location: str | None = None) -> StoreIO:
        """Reaches files through icefeed's stores, though the server names another way."""
        return StoreIO({**self.properties, **(properties or {})})

    @override
    def _response_to_table(
        self, identifier_tuple: tuple[str, ...], table_response: TableResponse
    ) -> Table:
        """Makes the table of a reply, with stores that can renew the keys which came with it."""
        table = super()._response_to_table(identifier_tuple, table_response)
        if are_handed_out(table.io.properties, self.properties):
            folder = table.metadata_location.rpartition("/")[0] + "/"
            renewal = KeyRequest(self.properties, identifier_tuple, folder)
            table.io = StoreIO(table.io.properties, renewal)
        return table

    def _exchange(self, token: str, kind: str) -> TokenResponse:
        """Asks the server for a new token in exchange for this one."""
        default_url = self.url(Endpoints.get_token, prefixed=False)
        form = {"grant_type": _TOKEN_EXCHANGE, "subject_token": token, "subject_token_type": kind}
        reply = self._session.post(
            self.properties.get("oauth2-server-uri", default_url),
            data=form | self._extract_optional_oauth_params(),
            headers={"Content-type": "application/x-www-form-urlencoded"},
        )
        reply.raise_for_status()
        granted = TokenResponse.model_validate_json(reply.text)
        # Each `KeyRequest` shares these properties, so a task takes the latest token along.
        self.properties["token"] = granted.access_token
        return granted


class RenewedToken(AuthManager):
    """A bearer token that a thread exchanges for a new one before it ends, even in an idle job."""

    def __init__(self, token: str) -> None:
        self._token = token
        self._kind = _ACCESS_TOKEN
        self._ends_at = _expiry_time(token) or time.time() + _ASSUMED_LIFE_SECONDS
        self._stopped = threading.Event()

    @override
    def auth_header(self) -> str:
        return f"Bearer {self._token}"

    def start(self, exchange: Callable[[str, str], TokenResponse]) -> None:
        threading.Thread(
            target=self._keep_renewing, args=(exchange,), name="icefeed-token", daemon=True
        ).start()

    def stop(self) -> None:
        self._stopped.set()

    def _keep_renewing(self, exchange: Callable[[str, str], TokenResponse]) -> None:
        """Renews the token until it is stopped, or the server refuses.

        It tries when half of the remaining time is over, so that a failure leaves time for more.
        """
        while not self._stopped.wait(self._seconds_until_renewal()):
            asked_at = time.time()
            try:
                reply = exchange(self._token, self._kind)
            except (requests.RequestException, ValueError) as error:
                if is_transient(error) and time.time() < self._ends_at:
                    log.debug("The catalog's token is not renewed yet: %s", error)
                    continue
                # The text of a reply that cannot be parsed may hold a token.
                why = "its reply has no token" if isinstance(error, ValueError) else error
                log.info("The catalog does not renew its token, which is used as it is: %s", why)
                return
            hide_secrets({"token": reply.access_token}, are_vended=True)
            self._token = reply.access_token
            self._kind = reply.issued_token_type or _ACCESS_TOKEN
            if reply.expires_in:
                self._ends_at = asked_at + reply.expires_in
            else:
                self._ends_at = _expiry_time(self._token) or asked_at + _ASSUMED_LIFE_SECONDS
            if self._ends_at <= time.time():
                return

    def _seconds_until_renewal(self) -> float:
        half = (self._ends_at - time.time()) / 2
        return min(max(half, _SHORTEST_PAUSE_SECONDS), _LONGEST_PAUSE_SECONDS)


def _expiry_time(token: str) -> float | None:
    """Returns the time at which a JSON web token ends, or None for any other token."""
    try:
        _header, claims, _signature = token.split(".")
        return float(json.loads(base64.urlsafe_b64decode(claims + "=="))["exp"])
    except (ValueError, KeyError, TypeError):
        return None
