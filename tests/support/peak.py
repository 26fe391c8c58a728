"""As a program: FORMAT FILE. Reads it as a worker does, and prints its counts and peak memory.

After a space, FORMAT may have the `from` of the field `v`.
"""

import json
import re
import sys
from collections import deque
from datetime import UTC
from pathlib import Path

from icefeed.formats.plan import FormatOptions, ReadPlan
from icefeed.formats.reader import Piece, Reader
from icefeed.storage.files import SourceFile
from icefeed.worker.reading import read_piece
from tests.support.reading import schema_of

if __name__ == "__main__":
    path = Path(sys.argv[2])
    format_, _, above = sys.argv[1].partition(" ")
    schema = schema_of(id="int", v={"type": "string", "from": above} if above else "string")
    plan = ReadPlan(FormatOptions(format_, row_tag="r"), schema, UTC, "file:///")
    piece = Piece(SourceFile(f"file://{path}", path.stat().st_size, 0))
    receipt, parts = read_piece(piece, lambda: path.open("rb"), Reader(plan), plan)
    deque(parts, maxlen=0)
    counts = None if receipt.failure else (receipt.rows_loaded, receipt.rows_rejected)
    # Not getrusage, which starts from the parent's peak.
    peak = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024
    print(json.dumps({"counts": counts, "peak": peak}))
