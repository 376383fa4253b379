"""Streams: sequences that arrive in chunks, whose state is carried from one to the next."""
