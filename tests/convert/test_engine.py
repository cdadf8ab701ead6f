"""The oracle is the original: it and its conversion are both run, and must print the same."""

import contextlib
import io
import random
import sys
import textwrap

import pytest

from tests.convert import libraries
from tests.convert.libraries import TABLE
from tests.convert.running import convert_bytes, convert_text


@pytest.fixture(scope="module", autouse=True)
def _installed(tmp_path_factory):
    sys.path.insert(0, folder := str(libraries.write(tmp_path_factory.mktemp("libraries"))))
    yield
    sys.path.remove(folder)
    for name in [name for name in sys.modules if name.partition(".")[0] in ("old", "new")]:
        del sys.modules[name]


def printed(code):
    """What it prints, and the functions of the old library that it calls."""
    called = set()

    def watch(frame, event, _):
        if event == "call" and frame.f_globals.get("__name__") == "old.net" and frame.f_code.co_name.islower():
            called.add(frame.f_code.co_name)

    with contextlib.redirect_stdout(io.StringIO()) as output:
        sys.setprofile(watch)
        try:
            exec(compile(code, "program", "exec"), {"__name__": "program"})
        finally:
            sys.setprofile(None)
    return output.getvalue(), called - {"<module>", "kept"}


COMPLETE = {
    "dotted": "import old.net\nprint(old.net.rank(), old.net.size(), old.version)",
    "alias": "import old.net as n\nprint(n.rank(), n.size(), n.kept())",
    "package alias": "import old as o\nprint(o.net.rank())",
    "from": "from old.net import rank, size as s, kept\nprint(rank(), s(), kept())",
    "from package": "from old import net, version\nprint(net.rank(), version)",
    "inner module": "from old.net.inner import rank\nprint(rank())",
    "star": "from old.net import *\nprint(rank(), size(), call(1, func=2), len('x'))",
    "two stars": "from os.path import *\nfrom old.net import *\nprint(size(), basename('a/b'))",
    "parameter": "import old.net as n\ndef f(n): return n.upper()\nprint(f('a'), n.size())",
    "comprehension": "import old.net as n\nprint([n.upper() for n in 'ab' * n.size()], n.size())",
    "rebound": "from old.net import size\nprint(size())\nsize = lambda: 'mine'\nprint(size())",
    "class scope": "from old.net import size\nclass A:\n size = 1\n def f(self): return size()\nprint(A().f(), A.size)",
    "in function": "def f():\n    import old.net as n\n    return n.size()\nn = 'x'\nprint(f(), n.upper())",
    "global": "def f():\n    global n\n    import old.net as n\nf()\nprint(n.rank())",
    "decorator": "from old import net\n@net.wrapped\ndef f(x=net.size()): return x\nprint(f())",
    "annotation": "import typing, old.net\ndef f(x: 'old.net.Info', y: old.net.Info): pass\n"
    "print([t.kind for t in typing.get_type_hints(f).values()], typing.get_type_hints(f)['x'].__module__ > '')",
    "f-string": "import old.net as n\nprint(f'{n.size():>{n.rank()}} {n.size() = }'\nf'{n.call(1, 2, mode=\"fast\")}')",
    "long f-string": "import old.net\nprint(f'''é\n{old.net.size()} {{old.net.size()}}\n'''"
    " 'x{old.net}' f'{old.net.rank()}')",
    "value": "import old.net\nfor f in (old.net.rank, old.net.size): print(f())",
    "partial": "from functools import partial\nfrom old.net import call\n"
    "f = partial(call, 1, func=2, wait=False)\nprint(f())",
    "hasattr": "import old.net as n\nprint(hasattr(n, 'size') and n.size())",
    "taken name": "import old.net\nnew = calls = 7\nprint(old.net.size(), old.net.call(1, 2), new, calls)",
    "guarded": "try:\n    import old.net as n\nexcept ImportError:\n    n = None\nprint(n and n.rank())",
    "one line": "if True: import old.net as n; print(n.size()); print(n.call(1, 2))",
    "continued": "import old. \\\n net\nprint(old\n # why\n . net.size())",
    "future": '"""Doc."""\nfrom __future__ import annotations\nimport old.net\nprint(__doc__, old.net.size())',
}
MARKED = {
    "unsupported": ("import old.net as n\nprint(n.gone(), n.size())", "Nothing does this"),
    "kwargs": ("import old.net as n\nprint(n.call(1, **{'func': 2}))", "**kwargs may hide"),
    "args": ("import old.net as n\nprint(n.call(*[1, 2, 3]))", "*args may hide"),
    "refused": ("import old.net as n\nprint(n.call(1, 2, device=0))", "one device"),
    "side effect": ("import old.net as n\nprint(n.call(1, 2, options=print('x')))", "side effects"),
    "unknown value": ("import old.net as n\nm = 'fast'\nprint(n.call(1, 2, mode=m))", "written out"),
    "as value": ("import old.net as n\nf = n.call; print(f(1, func=2))", "cannot be seen"),
    "later call": ("import functools, old.net as n\nf = functools.partial(n.call, 1); print(f(func=2))", "later call"),
    "module value": ("import old.net as n\nprint(getattr(n, 'size')())", "used as a value"),
    "variable": ("import old\no = old\nprint(o.net.size())", "through the variable o"),
    "string": ("import importlib\nprint(importlib.import_module('old.net').size())", "named in a string"),
    "either": ("import old.net as n\nif not n.rank(): import os as n\nprint(n.call(1, func=2))", "more than one way"),
    "member": ("import old.net as n\nprint(n.Info.__name__)", "has no __name__"),
    "inside brackets": ("import old.net as n\nprint('''a\nb''', \\\n  n.gone())", "Nothing"),
    "elif": ("import old.net as n\nif 0: pass\nelif n.gone(): print(1)", "Nothing"),
}


@pytest.mark.parametrize("code", COMPLETE.values(), ids=COMPLETE)
def test_a_use_is_converted(code):
    new, marks = convert_text(code, TABLE)
    want, called = printed(code)
    assert not marks
    assert printed(new) == (want, set())
    assert new != code and (called or "Info" in code)


@pytest.mark.parametrize(("code", "reason"), MARKED.values(), ids=MARKED)
def test_what_cannot_be_converted_is_marked_and_still_runs(code, reason):
    new, marks = convert_text(code, TABLE)
    assert any(reason in mark.reason and mark.line == code.count("\n") + 1 for mark in marks), marks
    assert "# TODO(oarlock): old.net" in new
    assert printed(new)[0] == printed(code)[0]


def random_call(rng):
    """Each argument logs its own evaluation, and the layout is any that Python allows."""
    values = {
        "to": ["log(1)", "(log(1))", "(k := log(1))"],
        "func": ["log('é,)#')", "log(2) if log(0) else log(3)"],
        "args": ["(log(4),)", "log(4) or log(5)"],
        "options": ["None", "[1, 2]", "(log)"],
        "wait": ["True", "False", "log(0)", "log(0) or log(6)", "(log(7) == 7)"],
        "mode": ["'fast'", '"slow"'],
        "limit": ["log(8)", "(log(8) + 1)"],
        "device": ["None"],
    }
    names, count = list(values), rng.randrange(9)
    keywords = [name for name in names[count:] if name in ("to", "func") or rng.random() < 0.5]
    rng.shuffle(keywords)
    parts = [rng.choice(values[name]) for name in names[:count]]
    parts += [f"{name}{rng.choice(['=', ' = '])}{rng.choice(values[name])}" for name in keywords]
    gaps = iter(rng.choice(["", " ", "\n    ", f"  # note {n}, (\n    "]) for n in range(100))
    inside = ",".join(next(gaps) + part + (next(gaps) if rng.random() < 0.2 else "") for part in parts)
    return f"n.call({inside}{rng.choice(['', ',' + next(gaps)])})"


@pytest.mark.parametrize("seed", range(5))
def test_arguments_are_evaluated_once_and_in_order(seed):
    rng = random.Random(seed)
    for _ in range(60):
        code = f"import old.net as n\ndef log(x): print(x); return x\nprint({random_call(rng)})\n"
        new, marks = convert_text(code, TABLE)
        assert not marks and printed(new) == (printed(code)[0], set()), code + new
        assert new.count("# note") == code.count("# note"), code + new


BEFORE = """\
    #!/usr/bin/env python
    {coding}
    '''Café: old.net.size() stays.'''
    import os, old.net as n  # why
    \f
    def f( x ) :
    \treturn 'é' + str( n.call( x , func = 'é' ) )  # old.net.size
    n.gone()"""
AFTER = """\
    #!/usr/bin/env python
    {coding}
    '''Café: old.net.size() stays.'''
    import os, old.net as n  # why
    from new import calls
    \f
    def f( x ) :
    \treturn 'é' + str( calls.call( x , fn = 'é', limit=5 ) )  # old.net.size
    # TODO(oarlock): old.net.gone: Nothing does this.
    n.gone()"""


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "latin-1", "gb18030"])
def test_all_other_bytes_stay(encoding, newline):
    def saved(text):
        coding = "#" if "utf" in encoding else f"# coding: {encoding}"
        return textwrap.dedent(text).format(coding=coding).replace("\n", newline).encode(encoding)

    assert convert_bytes(saved(BEFORE), TABLE)[0] == saved(AFTER)


def test_an_import_of_the_outer_package_stays():
    assert convert_text("import old\nold.net.rank()\n", TABLE)[0] == "import old\nimport new\nnew.rank()\n"


def test_only_the_import_changes_where_that_is_enough():
    new, _ = convert_text("from old.net import (\n    rank,  # mine\n    size,\n)\nrank(), size()\n", TABLE)
    assert new == "from new import (\n    rank,  # mine\n    world as size,\n)\nrank(), size()\n"
