"""`icefeed aws setup`, `teardown` and `policy`, and what `check --connect` tries of a queue.

Start at `commands.py`. `setup.py` and `teardown.py` plan the steps, which make their calls to AWS
through `cloud.py`.
"""
