import os

# Or every driver and worker compiles icefeed anew, which an installed one never does.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
