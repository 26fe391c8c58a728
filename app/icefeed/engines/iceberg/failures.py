"""Tells a passing failure of a request to a catalog from a lasting one."""

import requests

_TRANSIENT_STATUSES = {408, 419, 429, 500, 502, 503, 504}


def is_transient(error: Exception) -> bool:
    """Whether trying again may help. pyiceberg raises its own errors from those of `requests`."""
    for refusal in (error, error.__cause__):
        if isinstance(refusal, requests.HTTPError) and refusal.response is not None:
            return refusal.response.status_code in _TRANSIENT_STATUSES
    lost = (requests.ConnectionError, requests.Timeout, requests.exceptions.ChunkedEncodingError)
    return isinstance(error, lost) and not isinstance(error, requests.exceptions.SSLError)
