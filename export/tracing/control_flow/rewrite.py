"""Gives the user's loops, branches and subscripts hooks, for the length of a trace.

A function's code is replaced by one that is compiled from its source file with these changes, and
with the same line numbers:

    for x in items: ...    for attempt in Loop(items, ...):
                               with attempt as x: ...
    while test: ...        the same, starting with `if not test: break`
    if test: ...           for attempt in branch(...):
                               with attempt: if test: ...
    [f(x) for x in items]  comprehension(lambda items: [f(x) for x in items], items)
    items[i]               indexed(items)[i]

Outside a trace the hooks do what Python does, so other threads may run the same functions.
"""

import ast
import collections
import contextlib
import copy
import functools
import linecache
import threading
import types
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from rnnx.export.tracing.control_flow import branches, iterables, loops

# The code gets this module as a constant, in place of this text, so it needs no global name.
_HOOKS = "rnnx control flow hooks"
_hooks = types.ModuleType("hooks")
vars(_hooks).update(
    Loop=loops.Loop,
    WHILE=loops.WHILE,
    comprehension=loops.comprehension,
    branch=branches.branch,
    indexed=iterables.indexed,
)
_REWRITING = threading.RLock()
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
_SUSPENDS = (ast.Yield, ast.YieldFrom, ast.Await)
_MOST_NESTED = 7  # Python allows 20 nested blocks, and each hook takes two.


@contextlib.contextmanager
def rewritten(functions: Iterable[types.FunctionType]) -> Iterator[None]:
    """Replaces the code of these functions, and so of any that they go on to define."""
    with _REWRITING, contextlib.ExitStack() as undo:
        for function in functions:
            old, file = function.__code__, function.__code__.co_filename
            found = _compiled(file, "".join(linecache.getlines(file))).get(_key(old), [])
            if len(found) == 1:  # Two lambdas on one line cannot be told apart.
                undo.callback(setattr, function, "__code__", old)
                function.__code__ = found[0]
        yield


def _key(code: types.CodeType) -> tuple[Any, ...]:
    arguments = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    return code.co_name, code.co_firstlineno, arguments, code.co_freevars


@functools.lru_cache(maxsize=32)
def _compiled(file: str, source: str) -> dict[tuple[Any, ...], list[types.CodeType]]:
    found = collections.defaultdict(list)

    def linked(code: types.CodeType) -> types.CodeType:
        constants = [
            linked(each) if isinstance(each, types.CodeType) else each for each in code.co_consts
        ]
        constants = [_hooks if type(each) is str and each == _HOOKS else each for each in constants]
        found[_key(code)].append(result := code.replace(co_consts=tuple(constants)))
        return result

    # A notebook's cell may hold what is not Python. Its functions then stay as they are.
    with contextlib.suppress(SyntaxError), warnings.catch_warnings(action="ignore"):
        tree = ast.fix_missing_locations(_Rewriter().visit(ast.parse(source, file)))
        linked(compile(tree, file, "exec", dont_inherit=True))
    return found


def _own_nodes(nodes: Iterable[ast.AST], into_loops: bool = True) -> Iterator[ast.AST]:
    """Yields the nodes under these, but for those of inner functions, and maybe inner loops."""
    for node in nodes:
        yield node
        if isinstance(node, ast.For | ast.While) and not into_loops:
            yield from _own_nodes(node.orelse, into_loops)
        elif not isinstance(node, _FUNCTIONS):
            yield from _own_nodes(ast.iter_child_nodes(node), into_loops)


def _has(kinds: Any, nodes: Iterable[ast.AST], into_loops: bool = True) -> bool:
    return any(isinstance(node, kinds) for node in _own_nodes(nodes, into_loops))


def _names(*nodes: ast.AST) -> collections.Counter[str]:
    inner = (each for node in nodes for each in ast.walk(node))
    return collections.Counter(each.id for each in inner if isinstance(each, ast.Name))


def _reads(node: ast.AST) -> collections.Counter[str]:
    """Counts the mentions of each name that need its value."""
    updated = {each.target for each in ast.walk(node) if type(each) is ast.AugAssign}
    stored = (each for each in ast.walk(node) if type(getattr(each, "ctx", None)) is ast.Store)
    return _names(node) - _names(*(n for n in stored if type(n) is ast.Name and n not in updated))


def _template(text: str, at: Any, **parts: Any) -> Any:
    """Parses statements, which get the line of `at`, and puts nodes in place of some names."""

    class Filler(ast.NodeTransformer):
        def visit_Name(self, node: ast.Name) -> Any:
            return parts.get(node.id, node)

        def visit_Expr(self, node: ast.Expr) -> Any:
            return parts.get(getattr(node.value, "id", "")) or self.generic_visit(node)

    tree = ast.parse(text.replace("HOOKS", repr(_HOOKS)))
    for node in ast.walk(tree):
        if hasattr(node, "lineno"):
            place = {"lineno": at.lineno, "end_lineno": at.lineno}
            vars(node).update(place, col_offset=at.col_offset, end_col_offset=at.col_offset)
    return Filler().visit(tree).body


def _with_one_return(body: list[ast.stmt]) -> list[ast.stmt]:
    """If a function ends in a loop and a `return`, turns a `return` in the loop into a `break`."""
    *before, loop, last = [ast.Pass(), *body] if len(body) == 1 else body
    if not isinstance(loop, ast.For | ast.While) or not isinstance(last, ast.Return):
        return body
    early = [each for each in _own_nodes(loop.body) if isinstance(each, ast.Return)]
    sides = [each.body for each in _own_nodes(loop.body, False) if isinstance(each, ast.If)]
    side = next((each for each in sides if each[-1:] == early), None)
    if side is None or not (early[0].value and last.value) or _has((ast.With, ast.Try), [loop]):
        return body
    side[-1:] = _template("_rnnx_early = True; break", early[0])
    text = "_rnnx_early = False\nLOOP\n_rnnx_to = EARLY if _rnnx_early else LATE\nreturn _rnnx_to"
    return [*before, *_template(text, loop, LOOP=[loop], EARLY=early[0].value, LATE=last.value)]


def _scope(names: Iterable[str]) -> str:
    return f"lambda: [{', '.join(sorted(names))}]"


class _Rewriter(ast.NodeTransformer):
    def __init__(self) -> None:
        self._mentions: collections.Counter[str] | None = None  # In the enclosing function.
        self._reads = collections.Counter[str]()
        self._attempt: str | None = None  # The variable of the enclosing loop, if it has hooks.
        self._first_break: ast.AST | None = None
        self._depth = 0

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        inner, node.body = _Rewriter(), _with_one_return(node.body)
        shared = [n for each in ast.walk(node) if type(each) is ast.Nonlocal for n in each.names]
        inner._mentions = _names(node) + collections.Counter(shared)
        inner._reads = _reads(node) + collections.Counter(shared)
        node.body = inner._block(node.body)
        return node

    def visit_ClassDef(self, node: ast.ClassDef) -> ast.AST:
        node.body = _Rewriter()._block(node.body)  # noqa: SLF001
        return node

    def visit_Lambda(self, node: ast.Lambda) -> ast.AST:
        outer, self._mentions = self._mentions, self._mentions or _names(node)
        node.body, self._mentions = self.visit(node.body), outer
        return node

    def visit_AsyncFunctionDef(self, node: ast.AST) -> ast.AST:
        return node

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST:
        node.value = node.value and self.visit(node.value)
        return node

    def _block(self, statements: Sequence[ast.stmt]) -> list[ast.stmt]:
        holder = ast.Module(list(statements), [])
        self.generic_visit(holder)
        return holder.body

    def _scopes(self, node: ast.AST) -> str:
        """Returns functions that hold the statement's variables, and those that only it needs."""
        assert self._mentions is not None
        own = _names(node)
        # A nested statement may run again, and then read what it has set.
        uses, all_uses = (own, self._mentions) if self._depth else (_reads(node), self._reads)
        private = [name for name in own if all_uses[name] <= uses[name]]
        return f"{_scope(own)}, {_scope(private)}"

    def _may_hook(self, node: ast.AST) -> bool:
        is_deep = self._depth >= _MOST_NESTED
        return self._mentions is not None and not is_deep and not _has(_SUSPENDS, [node])

    def visit_For(self, node: ast.For | ast.While) -> Any:
        outer = self._attempt, self._first_break, self._depth
        if not self._may_hook(node) or _has(ast.Return, node.body):
            self._attempt, self._depth = None, self._depth + 1
            node.body = self._block(node.body)
            self._attempt, self._first_break, self._depth = outer
            node.orelse = self._block(node.orelse)
            return node
        loop, attempt = f"_rnnx_loop{self._depth}", f"_rnnx_attempt{self._depth}"
        scopes, body = self._scopes(node), node.body
        breaks = isinstance(node, ast.While) or _has(ast.Break, body, into_loops=False)
        if isinstance(node, ast.While):
            body = [*_template("if not TEST: break", node, TEST=node.test), *body]
            items, target = _template("HOOKS.WHILE", node)[0].value, ast.Name("_rnnx", ast.Store())
        else:
            items, target = self.visit(node.iter), node.target  # type: ignore[assignment]
        stored = [n for n in ast.walk(target) if isinstance(getattr(n, "ctx", None), ast.Store)]
        targets = _scope(n.id for n in stored if isinstance(n, ast.Name))
        tests = [each for each in body[:2] if isinstance(each, ast.If)]
        is_true = isinstance(node, ast.While) and isinstance(node.test, ast.Constant)
        first = tests[-1] if is_true else body[0]
        self._first_break = first.body[0] if isinstance(first, ast.If) else None
        self._attempt, self._depth = attempt, self._depth + 1
        body = self._block(body)
        self._attempt, self._first_break, self._depth = outer
        text = (
            f"{loop} = HOOKS.Loop(ITEMS, {scopes}, {targets}, {breaks})\n"
            f"for {attempt} in {loop}:\n with {attempt} as TARGET: BODY\n"
        ) + (f"if not {loop}.left: ELSE" if node.orelse else "")
        orelse = self._block(node.orelse)
        return _template(text, node, ITEMS=items, TARGET=target, BODY=body, ELSE=orelse)

    visit_While = visit_For

    def visit_Break(self, node: ast.Break) -> Any:
        if self._attempt is None:
            return node
        return _template(f"{self._attempt}.leave({node is self._first_break}); continue", node)

    def visit_If(self, node: ast.If) -> Any:
        jumps = _has((ast.Break, ast.Continue), [node], into_loops=False)
        if jumps or _has((ast.Return, ast.Raise), [node]) or not self._may_hook(node):
            return self.generic_visit(node)
        attempt, scopes = f"_rnnx_attempt{self._depth}", self._scopes(node)
        self._depth += 1
        side = node
        while True:
            side.test = self.visit(side.test)
            side.body = [*_template(f"{attempt}.chosen()", side), *self._block(side.body)]
            if len(side.orelse) != 1 or not isinstance(side.orelse[0], ast.If):
                break
            side = side.orelse[0]
        side.orelse = [*_template(f"{attempt}.chosen()", side), *self._block(side.orelse)]
        self._depth -= 1
        text = f"for {attempt} in HOOKS.branch({scopes}):\n with {attempt}: BODY"
        return _template(text, node, BODY=[node])

    def visit_Assign(self, node: ast.Assign) -> Any:
        if not isinstance(choice := node.value, ast.IfExp) or not self._may_hook(node):
            return self.generic_visit(node)
        assert self._mentions is not None
        self._mentions += _names(*node.targets)
        sides = [
            [ast.copy_location(ast.Assign(copy.deepcopy(node.targets), value), node)]
            for value in (choice.body, choice.orelse)
        ]
        return self.visit(ast.copy_location(ast.If(choice.test, *sides), node))  # type: ignore[arg-type]

    def visit_ListComp(self, node: ast.ListComp | ast.GeneratorExp) -> ast.AST:
        binds = any(isinstance(each, ast.NamedExpr) for each in ast.walk(node))
        if self._mentions is None or binds or _has(_SUSPENDS, [node]):
            return node
        self.generic_visit(node)
        first = node.generators[0]
        items, first.iter = first.iter, ast.Name("_rnnx_items", ast.Load())
        text = "HOOKS.comprehension(lambda _rnnx_items: WHOLE, ITEMS)"
        return _template(text, node, WHOLE=node, ITEMS=items)[0].value  # type: ignore[no-any-return]

    visit_GeneratorExp = visit_ListComp

    def visit_Subscript(self, node: ast.Subscript | ast.Attribute) -> ast.AST:
        self.generic_visit(node)
        if self._mentions is not None and getattr(node, "attr", "pop") == "pop":
            node.value = _template("HOOKS.indexed(ITEMS)", node, ITEMS=node.value)[0].value
        return node

    visit_Attribute = visit_Subscript
