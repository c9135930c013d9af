import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import yaml

from tests.quiet import ROOT
from trackhub import Options
from trackhub.options.schema import KEYS

SECRET = "made-up-marker-1234"


def write(name, text):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return path


def load(text, *flags):
    return Options.load(write("a.yaml", text), flags)


def test_includes_are_relative_and_deep_and_the_later_wins():
    write("common/deep.yaml", "net: {depth: 1, width: 1, kind: deep}\nlist: [1, 2]")
    write("common/first.yaml", "__include__: deep.yaml\nnet: {width: 2}")
    write("common/second.yaml", "net: {width: 3, depth: 3}\nlist: [3]")
    write("common/part.yaml", "lr: 0.5")
    top = "__include__: [../common/first.yaml, ..\\common\\second.yaml]\nnet: {depth: 4}\n"
    options = Options.load(write("mine/top.yaml", top + "sgd: {__include__: ../common/part.yaml}"))
    assert options.to_dict() == {"net": {"depth": 4, "width": 3, "kind": "deep"}, "list": [3], "sgd": {"lr": 0.5}}


def test_a_cycle_is_named_and_a_diamond_is_none():
    write("b.yaml", "__include__: a.yaml")
    with pytest.raises(ValueError, match=r"cycle: a\.yaml -> b\.yaml -> a\.yaml"):
        load("__include__: b.yaml")
    write("b.yaml", "__include__: c.yaml")
    write("c.yaml", "x: 1")
    assert load("__include__: [b.yaml, c.yaml]") == {"x": 1}


def test_numbers_and_text_survive_files_flags_and_saving():
    expected = {"lr": 1e-3, "wd": 5e-6, "name": "1e3"}
    from_flags = load("lr: 0.1\nwd: 0\nname: x", "--lr", "1e-3", "--wd=5E-6", "--name", "1e3")
    for options in (load('lr: 1e-3\nwd: 5E-6\nname: "1e3"'), from_flags):
        options.save("saved.yaml")
        for values in (options, Options.load("saved.yaml"), yaml.safe_load(Path("saved.yaml").read_text())):
            assert repr(dict(values)) == repr(expected)


def test_what_only_looks_like_a_number_is_text():
    options = load("a: 007\nb: 1:30\nc: 2024_01_31\nd: 2024-01-31\non: None\nf: 10_000\ng: -.5\nh: none")
    assert list(options.values()) == ["007", "1:30", "2024_01_31", "2024-01-31", None, 10_000, -0.5, "none"]
    assert "on" in options
    options.save("saved.yaml")
    assert Options.load("saved.yaml") == options


def test_text_pasted_from_a_page_or_written_by_yaml_dump():
    assert load("a:\n\xa0\xa0b:\xa01\n\xa0\xa0c: x\xa0y") == {"a": {"b": 1, "c": "x\xa0y"}}
    assert load(yaml.dump({"betas": (0.9, 0.99)})).betas == [0.9, 0.99]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_as_windows_saves_them(encoding):
    assert load("---\r\nname: café\r\nnet:\r\n    size: 2\r\n...\r\n".encode(encoding)) == {
        "name": "café",
        "net": {"size": 2},
    }


@pytest.mark.parametrize(
    ("old", "words", "new"),
    [
        ("0.1", ["1"], 1.0),
        ("0.1", ["-1e-3"], -0.001),
        ("8", ["1e3"], 1000),
        ("text", ["007"], "007"),
        ("text", ["true"], "true"),
        ("text", ["a: #b"], "a: #b"),
        ("text", ["null"], None),
        ("false", [], True),
        ("true", ["False"], False),
        ("null", ["3"], 3),
        ("null", ['"3"'], "3"),
        ("[1, 5]", ["3"], [3]),
        ("[a]", ["1", "b:min"], ["1", "b:min"]),
        ("[1]", ["[2, 3]"], [2, 3]),
        ("[1]", ["(2, 3)"], [2, 3]),
        ("[0.5]", ["2", "3"], [2.0, 3.0]),
        ("???", ["0.5"], 0.5),
    ],
)
def test_a_flag_keeps_the_type(old, words, new):
    assert repr(load(f"net:\n  key: {old}", "--net.key", *words).net.key) == repr(new)


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        ("net: {size: 1}", ["--net.sise", "2"], r"a.yaml, flag --net.sise: .*did you mean --net.size\?"),
        ("net: {size: 1}", ["--size", "2"], r"did you mean --net.size\?"),
        ("net: {size: 2}", ["--net.size", "1.5"], "a.yaml.*expected a whole number, not '1.5'"),
        ("net: {size: 2}", ["--net.size"], "expected a whole number"),
        ("net: {size: 2}", ["--net", "3"], "expected a section"),
        ("net: {size: 2}", ["net.size=3"], "follows no flag"),
        ("go: true", ["--go", "flase"], "expected true or false"),
        ("a: 1\nb: 2\na: 3", [], "a.yaml:3: a is given twice"),
        ("a:\n\tb: 1", [], r"a.yaml:2: not valid YAML: found character '\\t'"),
        ("```yaml\na: 1\n```", [], "a.yaml:1: not valid YAML: found character '`'"),
        ("name: café".encode("cp1252"), [], "a.yaml: .*save it as UTF-8"),
        ("a: 1\n---\nb: 2", [], "a.yaml:2: not valid YAML: but found another document"),
        ("- a", [], "must hold one YAML document"),
        ("a: &x [*x]", [], "contains itself"),
        ("a: !!python/name:os.getcwd", [], "not valid YAML"),
        ("size: 1\nb: ${sise}", [], r"a.yaml:2: b: .*did you mean 'size'\?"),
        ("a: !!int many", [], "a.yaml: not valid YAML"),
        ("a: \0", [], "a.yaml: not valid YAML"),
        ("[a]: 1", [], "a.yaml:1: a key must be a name"),
        ("a: [1]", ["--a", "[1"], "flag --a.*not valid YAML"),
        ("a: ${b}\nb: ${a}", [], "a.yaml:2: b: Recursive"),
        ("a: ['${b}']\nb: ['${a}']", [], "contains itself"),
        ("a: ${b", [], "a.yaml:1: a: "),
        ("a: ???", [], "give one with --a"),
        ("a: ${oc.env:NOT_SET_ANYWHERE}", [], "a.yaml:1: a: .*NOT_SET_ANYWHERE"),
        ("__include__: aa.yaml", [], r"a.yaml: there is no options file aa.yaml; did you mean 'a.yaml'\?"),
    ],
)
def test_mistakes_name_the_place_in_one_line(text, flags, message):
    with pytest.raises(ValueError, match=message) as caught:
        load(text, *flags)
    assert "\n" not in str(caught.value)


def test_from_python():
    options = Options({"net": {"sizes": (1, 2), "rate": 0.5}, "dir": Path("x"), "copy": "${net.rate}"})
    assert options.net.sizes == options["net.sizes"] == options["net"]["sizes"] == [1, 2]
    assert (options.get("net.other", 3), "net.rate" in options, options.dir) == (3, True, "x")
    assert (options.with_overrides({"net.rate": 2}).copy, options.copy) == (2.0, 0.5)
    assert pickle.loads(pickle.dumps(options)) == options
    with pytest.raises(AttributeError, match=r"no option net\.rat; did you mean 'rate'"):
        _ = options.net.rat
    with pytest.raises(AttributeError, match="read-only"):
        options.dir = "y"


def test_saving_resolves_all_but_secrets(monkeypatch):
    monkeypatch.setenv("SOME_VALUE", SECRET)
    monkeypatch.setenv("DATA", "/data")
    options = load(
        f"""
        api_key: ${{oc.env:SOME_VALUE,{SECRET}}}
        url: postgres://me:${{oc.env:SOME_VALUE}}@db/x
        header: use ${{api_key}}
        db: {{password: typed-{SECRET}}}
        data: ${{oc.env:DATA}}/images
        template: \\${{name}}
        num_tokens: 512
        """
    )
    options.save("saved.yaml")
    text = Path("saved.yaml").read_text()
    assert SECRET not in text + repr(options)
    assert "data: /data/images" in text
    assert Options.load("saved.yaml") == options.to_dict() | {"db": {"password": "***"}}
    assert (options.header, options.template) == (f"use {SECRET}", "${name}")


def test_the_reference_has_every_key():
    reference = (ROOT / "docs/experiments.md").read_text()
    assert [key for key in KEYS if f"`{key}`" not in reference and key != "model.network.name"] == []


def test_every_rank_may_save_to_the_same_file():
    options = Options({"net": {"size": 1}})
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(options.save, ["saved/a.yaml"] * 200))
    assert Options.load("saved/a.yaml") == options
    assert [path.name for path in Path("saved").iterdir()] == ["a.yaml"]


def test_references_of_every_form_in_any_order():
    options = load(
        """
        first: ${nested.${which}}-${oc.select:late,none}-${oc.select:absent,none}
        nested: {name: "${..sizes[1]}", own: "${copy.plain}", plain: 1}
        copy: ${nested}
        which: name
        sizes: [1, "${late}"]
        late: ${later}
        later: 7
        template: \\${x}
        again: a ${template}
        """
    )
    assert (options.first, options.again) == ("7-7-none", "a ${x}")
    assert options.to_dict()["copy"] == {"name": 7, "own": 1, "plain": 1}


def test_paths_are_local_and_a_disk_error_names_its_cause(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    Options({"a": 1}).save("~/a.yaml")
    assert load("__include__: ~/a.yaml") == Options.load("~/a.yaml") == {"a": 1}
    with pytest.raises(ValueError, match="must be a local path, not a URL"):
        Options({}).save("s3://bucket/a.yaml")
    with pytest.raises(OSError, match=r"a\.yaml/b/c\.yaml cannot be written \(Not a directory\).* with path"):
        Options({}).save("a.yaml/b/c.yaml")


def test_options_need_no_torch():
    program = "import sys, trackhub; trackhub.Options({'a': 1}).save('a.yaml'); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
