"""Bundles on Ray: a Serve deployment, and a step of a Data job. It needs the `ray` extra."""

try:
    from rnnx.runtime.serving.ray_data import map_bundle
    from rnnx.runtime.serving.ray_serve import deployment
except ModuleNotFoundError as error:
    raise ImportError(
        f'rnnx.ray needs {error.name}; in a clone, run `pip install ".[ray]"`'
    ) from error

__all__ = ["deployment", "map_bundle"]
