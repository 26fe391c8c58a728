"""Puts files into the source."""

import json
import os

from tests.support.feed.project import Project


class Producer(Project):
    def write(self, name, content, modified=None):
        path = self.source / name
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = self.folder / "draft"
        draft.write_bytes(content.encode() if isinstance(content, str) else content)
        if modified is not None:
            os.utime(draft, (modified, modified))
        draft.rename(path)
        return path

    def upload(self, name, ids, modified=None):
        """Writes a record for each id. An id that is text becomes a reject."""
        return self.write(name, lines_of(ids), modified)

    def send_records(self, name, *records, modified=None):
        return self.write(name, "".join(json.dumps(record) + "\n" for record in records), modified)

    def is_done(self):
        """Whether all that was sent is acknowledged. Only a queue has anything to acknowledge."""
        return True


def lines_of(ids):
    return "".join(json.dumps({"id": id_}) + "\n" for id_ in ids)
