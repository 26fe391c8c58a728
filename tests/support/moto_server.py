"""moto's server, whose Glue refuses a stale version and whose S3 creates a key only once."""

import threading
from contextlib import nullcontext

from moto.glue.exceptions import GlueClientError
from moto.glue.responses import GlueResponse
from moto.s3.responses import S3Response
from moto.server import main

_lock, _update = threading.Lock(), GlueResponse.update_table


def update_table(self):
    names = self._get_param("DatabaseName"), self._get_param("TableInput")["Name"]
    with _lock:
        present = self.glue_backend.get_table(*names).as_dict()["VersionId"]
        if self._get_param("VersionId", present) != present:
            raise GlueClientError("ConcurrentModificationException", "The version is stale.")
        return _update(self)


def in_one_step(respond):
    """moto looks for the key and then writes it, and another request may come between."""

    def locked(self, *arguments, **options):
        with _lock if self.headers.get("If-None-Match") == "*" else nullcontext():
            return respond(self, *arguments, **options)

    return locked


if __name__ == "__main__":
    GlueResponse.update_table = update_table
    S3Response._key_response = in_one_step(S3Response._key_response)
    main()
