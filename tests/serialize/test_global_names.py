import pytest

from nbdist._serialize import global_names


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("a + b.c", "a b"),
        ("a = 1\na + b", "b"),
        ("a = a + 1", "a"),
        ("a += 1", "a"),
        ("a.x = 1; b[c] = 2", "a b c"),
        ("a, *b = c\na, b", "c"),
        ("a: T\na", "T a"),
        ("if c:\n  a = 1\na", "a c"),
        ("if c:\n  a = 1\nelse:\n  a = 2\na", "c"),
        ("for x in xs:\n  f(x)\n  break", "f xs"),
        ("for x in xs: pass\nx", "x xs"),
        ("while (n := f()):\n  g(n)", "f g"),
        ("c and (n := 1)\nn", "c n"),
        ("with f() as h:\n  h.read()", "f"),
        ("try:\n  a = f()\nexcept E as e:\n  g(e)\na", "E a f g"),
        ("match v:\n  case [a, *b] if c:\n    a, b, d", "c d v"),
        ("[x for x in xs if y]", "xs y"),
        ("lambda x, y=d: x + z", "d z"),
        ("def f(x):\n  y = x\n  return y + z\nf(1)", "z"),
        ("def f():\n  return never_called", ""),
        ("def f():\n  return model\nmodel = 1\nf()", ""),
        ("def f():\n  return model\nf()\nmodel = 1", "model"),
        ("def f():\n  global n\n  n += 1\nf()", "n"),
        ("@d\ndef f():\n  return z", "d z"),
        ("class A(B):\n  x = 1\n  y = x + z\n  def m(self): return w", "B z"),
        ("class A:\n  def m(self): return w\nA()", "w"),
        ("import os.path\nfrom a import b as c\nos, c", ""),
        ("'a' # b\nf'{c!r:{d}}'", "c d"),
        ("del a", "a"),
        ("await f()", "f"),
        ("%time f(x)", "f x"),
        ("%timeit -n 10 -r2 -q f(x)", "f x"),
        ("%%time\ny = f(x)\ny", "f x"),
        ("%%timeit s = setup\nf(1)", "f setup"),
        ("%%capture out\n!echo {x}", "x"),
        ("!echo {a[1:n]} $b $$c {{d}} '$e'", "a b n"),
        ("files = !ls {folder}", "folder"),
        ("%cd $place", "place"),
        ("%env name=value", ""),
        ("def f(local):\n  !echo {local} {outer}\nf(1)", "outer"),
        ("model?", "model"),
    ],
)
def test_names_read(source, expected):
    found = global_names.of_cell(global_names.to_python(source)).reads.keys() - {
        "get_ipython",
        "__name__",
        "__annotations__",
    }
    assert found == set(expected.split())


def test_a_function_finds_the_names_assigned_before_its_first_use():
    cell = global_names.of_cell("early()\nmodel = 1\nlate()")
    assert cell.reads == {"early": set(), "late": {"model"}}


def test_errors_that_only_the_compiler_finds_are_syntax_errors():
    with pytest.raises(SyntaxError, match="outside"):
        global_names.of_cell("return 1")
