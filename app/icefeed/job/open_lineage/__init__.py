"""Reports a feed's runs through OpenLineage's client, where that has its own settings."""
