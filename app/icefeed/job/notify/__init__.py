"""Posts a feed's trouble to `notify.webhook`."""
