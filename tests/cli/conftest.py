import pytest

from icefeed.cli.main import main


@pytest.fixture
def icefeed(capsys, monkeypatch, tmp_path):
    """With no Java to be found, a command that reached for Spark would say so."""
    monkeypatch.setenv("JAVA_HOME", str(tmp_path))

    def run(*arguments, entry=main):
        with pytest.raises(SystemExit) as exit_:
            entry(list(map(str, arguments)))
        return exit_.value.code, *capsys.readouterr()

    return run
