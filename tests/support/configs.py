"""Settings, without the API."""

from icefeed.config.feeds import load_feeds
from icefeed.config.load import LoadOptions


def load_settings(config, overrides=(), **reading):
    (settings,) = load_feeds(config, overrides, LoadOptions(**reading)).fixed.values()
    return settings
