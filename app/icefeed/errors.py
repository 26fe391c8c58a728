"""Expected failures. The type says what happens next."""


class IcefeedError(Exception):
    """Stops the command. The message names the cause and the next step."""

    exit_status = 1


class ConfigError(IcefeedError):
    """The config or the command line is wrong."""

    exit_status = 2


class PassingFault(IcefeedError):
    """Trying again may help: the network, throttling, a conflict. Never blamed on a file."""


class BrokenFile(IcefeedError):
    """This file cannot be loaded. It is recorded as failed and the job goes on."""


class FileGone(IcefeedError):
    """The version that was found has since been deleted or replaced."""


class JvmEnded(IcefeedError):
    """Spark's JVM is gone, or on its way out."""


class Stopped(Exception):
    """The job was asked to stop while it waited."""
