"""moto's server, with a Glue that refuses a stale version as the real one does."""

import threading

from moto.glue.exceptions import GlueClientError
from moto.glue.responses import GlueResponse
from moto.server import main

_lock, _update = threading.Lock(), GlueResponse.update_table


def update_table(self):
    names = self._get_param("DatabaseName"), self._get_param("TableInput")["Name"]
    with _lock:
        present = self.glue_backend.get_table(*names).as_dict()["VersionId"]
        if self._get_param("VersionId", present) != present:
            raise GlueClientError("ConcurrentModificationException", "The version is stale.")
        return _update(self)


if __name__ == "__main__":
    GlueResponse.update_table = update_table
    main()
