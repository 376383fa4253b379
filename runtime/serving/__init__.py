"""Bundles behind HTTP: our own server, Triton and Ray."""
