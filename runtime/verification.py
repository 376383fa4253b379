"""`rnnx verify`: the reference check on each engine, with every outcome kept for the report."""

import contextlib
from dataclasses import dataclass

from rnnx.runtime.bundle.reader import Bundle
from rnnx.runtime.bundle.reference import Comparison, check_references, comparison_table
from rnnx.runtime.engines.base import Options
from rnnx.runtime.errors import EngineError, Unavailable
from rnnx.runtime.loading import open_models
from rnnx.runtime.terminal.table import format_table


@dataclass(frozen=True)
class Verification:
    comparisons: list[Comparison]
    targets: dict[str, str]  # What each engine that opened runs on.
    errors: dict[str, EngineError]  # Why each engine did not open, or did not finish.

    @property
    def failed(self) -> list[str]:
        """The engines that are wrong or broken. One that is only unavailable is not among them."""
        wrong = {result.engine for result in self.comparisons if not result.passed}
        broken = {name for name, error in self.errors.items() if not isinstance(error, Unavailable)}
        return sorted(wrong | broken)

    def __str__(self) -> str:
        engines = []
        for name in self.targets | self.errors:
            outcome = "passed" if name in self.targets else "not checked"
            details = [str(each[name]) for each in (self.targets, self.errors) if name in each]
            engines.append([name, "FAILED" if name in self.failed else outcome, ": ".join(details)])
        return f"{comparison_table(self.comparisons)}\n\n{format_table(engines)}"


def verify(bundle: Bundle, engine: str, options: Options) -> Verification:
    """Runs the bundle's references on an engine, or on `all`. One's failure stops no other."""
    found = Verification([], {}, {})
    for model in open_models(bundle, engine, options, check=False, failures=found.errors):
        with model:
            found.targets[model.engine] = model.executor.target
            try:
                paths = model.executor.paths()
                found.comparisons.extend(check_references(bundle, model.engine, paths))
                if bundle.manifest.stream:
                    with contextlib.suppress(Unavailable):
                        model.stream()  # The first stream pushes the references in pieces.
                        found.targets[model.engine] += ", and as a stream"
            except EngineError as error:
                found.errors[model.engine] = EngineError(str(error))
    return found
