"""Without the limits, most of these would run for hours."""

from functools import reduce
from pathlib import Path

import pytest

from trackhub import Options
from trackhub.options.errors import OptionsError


def doubling(first, line):
    """40 lines, each of which has the one before it twice. They are written last first."""
    lines = [f"a{level}: " + line.replace("N", f"a{level - 1}") for level in range(40, 0, -1)]
    return "\n".join([*lines, f"a0: {first}"])


ALIASES = ["&a0 {x: 1}", *(f"&a{level} [*a{level - 1}, *a{level - 1}]" for level in range(1, 40))]
NAMES = "".join(f"to_a{level}: a{level}\n" for level in range(40))
FILES = {
    "references in lists": (doubling(list(range(999)), '["${N}", "${N}"]'), "10,000,000 characters"),
    "references in short lists": (doubling("[x, x]", str(["${N}"] * 9)), "10,000,000 characters"),
    "references in text": (doubling("x", "${N}${N}"), "10,000,000 characters"),
    "references by a resolver": (doubling("x", "${oc.select:N}${oc.select:N}"), "10,000,000 characters"),
    "computed references": (NAMES + doubling("x", "${${to_N}}${${to_N}}"), "10,000,000 characters"),
    "many references": ("a: x\nb: " + "${a}" * 101, "100 references"),
    "aliases": (f"a: [{', '.join(ALIASES)}]", "10,000,000 characters"),
    "aliases of text": (f"a: &a {'x' * 20_000}\nb: [{'*a,' * 600}]", "10,000,000 characters"),
    "nesting": ("a: " + "{a: " * 150 + "1" + "}" * 150, "50 levels"),
    "nesting past the stack": ("a:\n" + "- " * 5000, "50 levels"),
    "nesting by references": ("a0: 1\n" + "".join(f"a{n + 1}: ['${{a{n}}}']\n" for n in range(60)), "50 levels"),
    "long keys": (f"? {'a' * 100_000}\n: {dict.fromkeys(range(200), 1)}", "10,000,000 characters"),
    "a large file": ("#" * 10_000_001, "10,000,000 characters"),
}


@pytest.mark.parametrize("name", FILES)
def test_files(name):
    text, limit = FILES[name]
    Path("a.yaml").write_text(text)
    with pytest.raises(OptionsError, match=f"a.yaml.*limit of {limit}") as caught:
        Options.load("a.yaml")
    assert len(str(caught.value)) < 300


@pytest.mark.parametrize(("times", "files", "limit"), [(2, 30, "10,000,000 characters"), (1, 500, "50 levels")])
def test_includes(times, files, limit):
    for number in range(files):
        Path(f"{number}.yaml").write_text(f"__include__: {[f'{number + 1}.yaml'] * times}")
    Path(f"{files}.yaml").write_text("x: 1")
    with pytest.raises(OptionsError, match=f"limit of {limit}"):
        Options.load("0.yaml")


def test_python_values_and_flags():
    itself = {}
    itself["a"] = itself
    shared = reduce(lambda inner, _: [inner, inner], range(40), 1)
    for value in (itself, shared, range(10**12), "x" * 10_000_001):
        with pytest.raises(OptionsError, match="limit of"):
            Options({"a": value})
        with pytest.raises(OptionsError, match=r"flag --a.*limit of"):
            Options({"a": None}).with_overrides({"a": value})
    for flags in (["--a", f"[{', '.join(ALIASES)}]"], ["--a", "[" * 600], ["--" + "a." * 5000, "1"]):
        with pytest.raises(OptionsError, match="limit of"):
            Options({"a": None}).with_overrides(flags)


def test_what_stays_small_loads_however_it_is_built():
    Path("a.yaml").write_text(doubling("''", "${N}${N}"))
    assert set(Options.load("a.yaml").values()) == {""}
    chain = {f"a{number}": f"${{a{number + 1}}}" for number in range(300)}
    assert Options(chain | {"a300": 1}).a0 == 1
    deepest = reduce(lambda inner, _: {"a": inner}, range(50), 1)
    Options(deepest).save("a.yaml")
    assert Options.load("a.yaml").to_dict() == deepest
