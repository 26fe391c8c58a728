"""Settings, without the API."""

from icefeed.config.feeds import load_feeds
from icefeed.config.load import Reading


def load_settings(config, overrides=(), **reading):
    (settings,) = load_feeds(config, overrides, Reading(**reading)).fixed.values()
    return settings
