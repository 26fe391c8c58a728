"""Plans the batches of deliveries, which land whole or not at all."""
