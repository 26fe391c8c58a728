"""Follows a page of the docs as a reader would.

The commands of its `console` blocks are run, and a block after "Save this as `FILE`:" or "Add this
to `FILE`:" goes into that file. With ICEFEED_WRITE_DOCS=1, the page gets what the commands print.
"""

import os
import re
import time

SHOWN_FOLDER = "/srv/pipeline"
_BLOCK = re.compile(
    r"(?:(?P<verb>[Ss]ave this as|Add this to) `(?P<file>[^`]+)`:\n\n)?"
    r"```(?P<kind>\w+)\n(?P<text>.*?)```",
    re.DOTALL,
)
# The rows that `show` prints are in no promised order.
_SHOWN_ROWS = re.compile(r"(\$ icefeed show (?:.*\n)+?─+\n)((?:[^$`].*\n)*)")
_VARYING = {
    r"\d{4}-\d\d-\d\dT[\d:.]+Z": "TIME",
    r"[\d.]+ (s|seconds?|minutes|hours|days)\b": "DURATION",
    r"\d+-[0-9a-f-]{36}": "VERSION",
    r"─+": "─",
    r" +": " ",
}


def follow(page, folder, processes, env=None):
    def step(block):
        if block["file"]:
            (path := folder / block["file"]).parent.mkdir(parents=True, exist_ok=True)
            with path.open("a" if block["verb"].startswith("Add") else "w") as file:
                file.write(block["text"])
            os.utime(path, (time.time() - 10,) * 2)  # A reader is slower than min_file_age.
        if block["kind"] != "console":
            return block[0]
        commands = re.findall(r"^\$ (.*)", block["text"], re.MULTILINE)
        return f"```console\n{''.join(map(run, commands))}```"

    def run(command):
        in_order = {"PYTHONUNBUFFERED": "1"}
        shell = ("bash", "-c", f"exec 2>&1; {command}")
        (process := processes.start(*shell, cwd=folder, env=in_order | (env or {}))).wait(300)
        lines = process.out.replace(str(folder), SHOWN_FOLDER).splitlines()
        printed = (line.rstrip() for line in lines if not line.startswith("Picked up JAVA"))
        return "".join(f"{line}\n" for line in (f"$ {command}", *printed))

    followed = _BLOCK.sub(step, written := page.read_text())
    if os.environ.get("ICEFEED_WRITE_DOCS") and _steady(followed) != _steady(written):
        page.write_text(followed)
    assert _steady(followed) == _steady(page.read_text())


def _steady(text):
    for pattern, name in _VARYING.items():
        text = re.sub(pattern, name, text)
    return _SHOWN_ROWS.sub(
        lambda shown: shown[1] + "".join(sorted(shown[2].splitlines(True))), text
    )
