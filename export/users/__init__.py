"""Users' own models. Nothing is known of one beforehand, so it is run to find out what it does."""
