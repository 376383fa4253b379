"""Chooses an engine for a bundle, and checks it against the bundle's reference outputs."""

import dataclasses
import functools
import logging
import os
from collections.abc import Iterable, Iterator

from rnnx.runtime.bundle.reader import Bundle, fingerprint, read_bundle
from rnnx.runtime.bundle.reference import check_references
from rnnx.runtime.engines import (
    ENGINES,
    candidates,
    check_bundle,
    check_choice,
    unavailable,
    what_works,
    why_unsupported,
)
from rnnx.runtime.engines.base import Options
from rnnx.runtime.errors import BundleError, EngineError, Unavailable
from rnnx.runtime.model import Model

_log = logging.getLogger("rnnx")


def load(
    bundle: str | os.PathLike[str],
    engine: str = "auto",
    *,
    threads: int | None = None,
    device: int | str | None = None,
    plan: str | os.PathLike[str] | None = None,
    profiles: Iterable[tuple[int, int]] | None = None,
) -> Model:
    """Opens a bundle, and checks the engine on the bundle's reference outputs.

    `auto` chooses the best engine that accepts the options and passes the check. `threads` is the
    most that one call uses, and defaults to the cores that the process may keep busy. `device` is
    a GPU's number. For `trt`, `plan` is a file or folder from `rnnx build`, and `profiles` are
    the `(rows, steps)` buckets to compile.
    """
    options = Options.checked(threads, device, plan, profiles)
    opened = read_bundle(bundle)
    model = open_model(opened, engine, options)
    # The working folder or a symbolic link may change before a pickled copy loads.
    options = dataclasses.replace(options, plan=options.plan and options.plan.resolve())
    source = os.path.realpath(bundle), fingerprint(opened.manifest.encode())
    model._reload = functools.partial(_reload, *source, model.engine, options)  # noqa: SLF001
    return model


def _reload(path: str, manifest: object, engine: str, options: Options) -> Model:
    """Loads a pickled model. `manifest` is the fingerprint of the manifest that it had."""
    bundle = read_bundle(path)
    if fingerprint(bundle.manifest.encode()) != manifest:
        raise BundleError(f"{path} has changed since this model was loaded from it; load it again")
    return open_model(bundle, engine, options)


def open_model(bundle: Bundle, engine: str, options: Options, check: bool = True) -> Model:
    """Does what `load` does for a bundle in memory. `auto` always runs the reference check."""
    if engine == "auto":
        model = next(_open_each(bundle, options, auto=True))
        _log.info("engine: %s (%s)", model.engine, model.executor.target)
        return model
    check_choice(engine, options)
    check_bundle(engine, bundle.manifest)
    try:
        return (_open_checked if check else Model)(bundle, engine, options)
    except Unavailable as error:
        raise unavailable(engine, error) from error


def open_models(
    bundle: Bundle,
    engine: str,
    options: Options,
    check: bool = True,
    failures: dict[str, EngineError] | None = None,
) -> list[Model]:
    """Works as `open_model` does, but also accepts `all`, for every engine that works.

    With `all`, the error of each other engine is added to `failures`.
    """
    if engine == "all":
        return list(_open_each(bundle, options, check, failures=failures))
    return [open_model(bundle, engine, options, check)]


def _open_each(
    bundle: Bundle,
    options: Options,
    check: bool = True,
    auto: bool = False,
    failures: dict[str, EngineError] | None = None,
) -> Iterator[Model]:
    """Yields a model on each engine that opens, best first. Raises if none does."""
    names = candidates(options)
    passed_over: dict[str, str] = {}
    for name in names:
        try:
            check_bundle(name, bundle.manifest)
            if auto and (why := ENGINES[name].by_name_only):
                raise Unavailable(f"{why}, so it must be asked for by name")
            model = (_open_checked if check else Model)(bundle, name, options)
        except EngineError as error:
            # A missing GPU is normal, and export has already reported an unsupported model.
            expected = ENGINES[name].takes or why_unsupported(name, bundle.manifest)
            level = logging.INFO if isinstance(error, Unavailable) and expected else logging.WARNING
            if failures is None:
                _log.log(level, "passed over engine %s: %s", name, error)
            else:  # The caller reports it. Its traceback would keep the engine's memory alive.
                failures[name] = type(error)(str(error))
            passed_over[name] = str(error)
        else:
            model.passed_over = dict(passed_over)
            yield model
    if len(passed_over) == len(names):
        reasons = "".join(f"\n  {name}: {why}" for name, why in passed_over.items())
        if option := " and ".join(sorted(options.specific)):
            raise EngineError(f"no engine can use this {option}:{reasons}\n{what_works()}")
        raise EngineError(f"no engine can run this bundle:{reasons}")


def _open_checked(bundle: Bundle, engine: str, options: Options) -> Model:
    model = Model(bundle, engine, options)
    try:
        for result in check_references(bundle, engine, model.executor.paths()):
            if not result.passed:
                remedy = "use another engine"
                if options.plan:
                    remedy = "check that the plan is this bundle's"
                raise EngineError(
                    f"engine {engine} fails the bundle's reference check: {result.output} is off "
                    f"by {result.error:.1e} on the probe '{result.probe}'; {remedy}, and see "
                    "`rnnx verify`"
                )
    except BaseException:
        model.close()
        raise
    return model
