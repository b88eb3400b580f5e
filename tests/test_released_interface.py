"""What the manual of version 0.1.0 shows may grow, and may not break.

data/released_interface.txt lists it. A line is `path`, `path(parameters)`, `path = value` or
`path is kind`. A class that only the library constructs has no parameters there.
In a path, `f()` is the class that `f` returns, and a default of `...` is one with no literal.
"""

import ast
import contextlib
import dataclasses
import functools
import importlib
import inspect
import io
import re
import runpy
import typing
from inspect import Parameter
from pathlib import Path
from unittest import mock

import jax
import pytest

import jaxrl_recover as rr
from tests.planning.drift import drift

DATA = Path(__file__).parent / "data"
RECORD = DATA / "released_interface.txt"
MODULES = ("rr", "rr.envs", "rr.viol", "rr.baselines", "rr.numerics")
KINDS = {
    "dataclass": dataclasses.is_dataclass,
    "tuple": lambda cls: issubclass(cls, tuple),
    "int": lambda cls: issubclass(cls, int),
    "RuntimeError": lambda cls: issubclass(cls, RuntimeError),
    "UserWarning": lambda cls: issubclass(cls, UserWarning),
}
POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
FIELD = object()


@functools.cache
def a_policy():
    return rr.load(DATA / "plan_1.safetensors", simulator=drift()).policy


@functools.cache
def an_oracle():
    """What `rr.extract` gives to a user's family."""

    class Given(Exception):
        pass

    class Family:
        def dimension(self, d):
            return d

        def init(self, key, x, y):
            return jax.tree_util.Partial(lambda w, x: x @ w, x[0])

        def extract(self, key, oracle, attempt):
            raise Given(oracle)

    with pytest.raises(Given) as caught:
        rr.extract(jax.random.key(0), Family(), lambda x: x[:, 0], 2)
    return caught.value.args[0]


def fields(cls):
    bases = reversed(getattr(cls, "__mro__", ()))
    return [name for base in bases for name in inspect.get_annotations(base)]


def find(path):
    root, *names = path.split(".")
    found = {"rr": lambda: rr, "policy": a_policy, "oracle": an_oracle}[root]()
    for name in names:
        if name.endswith("()"):
            found = typing.get_type_hints(getattr(found, name[:-2]))["return"]
        elif name in fields(found):
            found = FIELD
        else:
            assert name in dir(found), f"{name} is gone"
            found = getattr(found, name)
    return found


def literal(default):
    try:
        ast.literal_eval(repr(default).replace("inf", "1e999"))
    except (SyntaxError, ValueError):
        return ...
    return default


def parameters(function):
    """Without annotations, `self`, or defaults that cannot be written down."""
    return [
        it.replace(
            annotation=it.empty, default=it.empty if it.default is it.empty else literal(it.default)
        )
        for it in inspect.signature(function).parameters.values()
        if it.name != "self"
    ]


def parse(signature):
    return parameters(eval(f"lambda {signature}: None", {"inf": float("inf")}))


def breaks(old, new):
    """The ways in which a call that suited `old` may fail with `new`, or mean something else."""
    by_name = {it.name: place for place, it in enumerate(new)}
    for place, was in enumerate(old):
        if was.kind in VARIADIC:
            same = [at for at, it in enumerate(new) if it.kind == was.kind]
            if not same or (was.kind == was.VAR_POSITIONAL and same != [place]):
                yield f"{was} is gone, or has moved"
        elif was.name not in by_name:
            yield f"{was.name} is gone"
        else:
            now = new[by_name[was.name]]
            if now.kind not in (was.kind, was.POSITIONAL_OR_KEYWORD):
                yield f"{was.name} is now {now.kind.description}"
            if was.kind in POSITIONAL and by_name[was.name] != place:
                yield f"{was.name} has moved"
            if was.default is not was.empty and now.default != was.default:
                yield f"{was} is now {now}"
    known = {it.name for it in old}
    for now in new:
        if now.name not in known and now.default is now.empty and now.kind not in VARIADIC:
            yield f"{now.name} is new and required"


@functools.cache
def flags(subcommand):
    """Each flag in the help, with its choices or type, and its default."""
    with (
        mock.patch("sys.argv", ["jaxrl_recover", subcommand, "--help"]),
        contextlib.redirect_stdout(io.StringIO()) as output,
        pytest.raises(SystemExit) as stopped,
    ):
        runpy.run_module("jaxrl_recover", run_name="__main__")
    assert stopped.value.code == 0, f"{subcommand} is gone"
    text = " ".join(re.sub(r"\x1b\[[\d;]*m|[\u2500-\u257f]", "", output.getvalue()).split())
    found = re.findall(r"(--[\w-]+) (\S+) (?:(?! --).)*?\(default: (\S+)\)", text)
    return {flag: (re.findall(r"\w+", kind), default) for flag, kind, default in found}


def check(line):
    if line.startswith("$ "):
        _, subcommand, flag, choices, _, default = line.split()
        assert flag in flags(subcommand), f"{flag} is gone"
        accepted, now = flags(subcommand)[flag]
        assert set(choices.split("|")) <= set(accepted) and now == default, (accepted, now)
        return
    pattern = r"((?:\w+(?:\(\))?\.)*\w+)(?:\((.*)\)| = (.*)| is (.*))?"
    path, signature, value, kind = re.fullmatch(pattern, line).groups()
    found = find(path)
    owner, _, name = path.rpartition(".")
    if owner in MODULES and not name.startswith("_"):
        module = importlib.import_module(owner.replace("rr", "jaxrl_recover", 1))
        assert name in module.__all__, f"{name} is not in __all__"
    if signature is not None:
        problems = list(breaks(parse(signature), parameters(found)))
        assert not problems, "; ".join(problems)
    assert value is None or found == int(value), f"it is now {found}"
    assert kind is None or KINDS[kind](found), f"it is no {kind}"


def test_the_released_interface_is_kept():
    lines, broken = RECORD.read_text().splitlines(), []
    for line in lines:
        try:
            check(line)
        except (AssertionError, AttributeError, ImportError, TypeError) as error:
            broken.append(f"{line}\n    {str(error).splitlines()[0]}")
    assert lines and not broken, "\n".join(broken)


@pytest.mark.parametrize(
    ("new", "compatible"),
    [
        ("a, b=1, *, c=2", True),
        ("a=0, b=1, d=3, *, e=4, c=2", True),
        ("a, b=1, c=2, **more", True),
        ("a, d=3, b=1, *, c=2", False),
        ("a, b=1, *, c=2, d", False),
        ("a, *, b=1, c=2", False),
        ("a, /, b=1, *, c=2", False),
        ("z, b=1, *, c=2", False),
        ("a, b, *, c=2", False),
        ("a, b=1, *, c=3", False),
        ("a, b=1", False),
    ],
)
def test_growth_is_told_from_a_break(new, compatible):
    assert (not list(breaks(parse("a, b=1, *, c=2"), parse(new)))) == compatible


@pytest.mark.parametrize(
    "line",
    [
        "rr.absent",
        "rr.Fit.absent",
        "rr.Fit.__call__(x)",
        "rr.Fit is tuple",
        "rr.Status.EXACT = 99",
        "rr.save(obj, path)",
        "$ absent --dim INT = 32",
        "$ demo --absent INT = 32",
        "$ demo --dim INT = 33",
    ],
)
def test_a_line_that_does_not_hold_is_noticed(line):
    with pytest.raises(AssertionError):
        check(line)
