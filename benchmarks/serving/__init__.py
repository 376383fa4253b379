"""`rnnx serve` under load: beside its baselines, and with bad requests mixed in."""
