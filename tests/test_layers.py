"""The package's shape: which way imports point, and what would tie it to Unix."""

import ast
import graphlib
import re
from collections import defaultdict
from importlib import import_module
from pathlib import Path

import pytest

import rooflab

PACKAGE = Path(rooflab.__file__).parent
# Each may import those before it.
LAYERS = [
    "errors", "verdict", "files", "progress", "process", "store", "hardware", "models", "profiles", "isa", "user_code",
    "emulator", "checks", "dry", "predict", "examine", "launch", "frontends", "explain", "backends", "kernels",
    "ops", "measure", "report", "suite", "publish", "api", "cli", "__main__",
]  # fmt: skip
UNIX_MODULES = {"fcntl", "grp", "pty", "pwd", "resource", "termios"}
UNIX_NAMES = {"fork", "forkpty", "SIGALRM", "alarm", "setitimer", "getuid", "geteuid", "symlink", "symlink_to"}


@pytest.fixture(scope="module")
def sources():
    """Each module's path within the package, as a tuple of names, and its syntax tree."""
    paths = sorted(PACKAGE.rglob("*.py"))
    return {path.relative_to(PACKAGE).with_suffix("").parts: ast.parse(path.read_bytes()) for path in paths}


def imports(module, tree):
    """The full names that a module imports, also inside its functions."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            anchor = ["rooflab", *module[: -node.level]] if node.level else []
            yield from (".".join(filter(None, [*anchor, node.module, alias.name])) for alias in node.names)


def wrong_way(module, tree):
    below = LAYERS[: LAYERS.index(module[0]) + 1]
    names = (name.split(".") for name in imports(module, tree))
    # A public export such as `rooflab.bench` counts as above: taking it from the top would hide the layer.
    return [
        ".".join(name)
        for name in names
        if name[0] == "rooflab" and name[1:2] and name[1] not in [*below, "__version__"]
    ]


def unix_only(module, tree):
    imported = list(imports(module, tree))
    used = {node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
    used |= {name.rpartition(".")[2] for name in imported}
    start_methods = {node.value for node in ast.walk(tree) if isinstance(node, ast.Constant)} & {"fork", "forkserver"}
    return sorted({name.partition(".")[0] for name in imported} & UNIX_MODULES | used & UNIX_NAMES | start_methods)


def test_imports_point_up_the_list(sources):
    faults = {module: wrong_way(module, tree) for module, tree in sources.items() if module != ("__init__",)}
    assert {module: names for module, names in faults.items() if names} == {}


def import_cycle(sources):
    """Imports inside functions, and those only for type checkers, count too."""
    names = {".".join(["rooflab", *module]).removesuffix(".__init__"): module for module in sources}
    graph = {}
    for name, module in names.items():
        imported = (each if each in names else each.rpartition(".")[0] for each in imports(module, sources[module]))
        graph[name] = {each for each in imported if each in names and each != name}
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return error.args[1]
    return None


def test_no_modules_import_each_other(sources):
    assert import_cycle(sources) is None
    circle = {("a", "x"): "from rooflab.a import y", ("a", "y"): "if TYPE_CHECKING:\n    from rooflab.a.x import X"}
    assert import_cycle({module: ast.parse(text) for module, text in circle.items()})


def test_nothing_below_the_front_ends_imports_torch_or_triton(sources):
    below = LAYERS[LAYERS.index("isa") : LAYERS.index("frontends")]
    imported = {
        name.partition(".")[0] for module in sources if module[0] in below for name in imports(module, sources[module])
    }
    assert "numpy" in imported and not imported & {"torch", "triton"}


def test_no_two_types_on_a_launchs_path_share_a_name(sources):
    path, places = ["verdict", *LAYERS[LAYERS.index("isa") : LAYERS.index("backends") + 1]], defaultdict(list)
    for module, tree in sources.items():
        for node in tree.body if module[0] in path or module[-1] in ("inspection", "launches", "ranking") else ():
            if isinstance(node, ast.ClassDef):
                places[node.name.lstrip("_")].append(module)
            elif isinstance(node, ast.Assign) and re.fullmatch(r"_?[A-Z][a-z]\w*", ast.unparse(node.targets[0])):
                places[ast.unparse(node.targets[0]).lstrip("_")].append(module)
    assert "Kernel" in places and {name: found for name, found in places.items() if len(found) > 1} == {}


def test_nothing_needs_unix(sources):
    """`process` forks only where it can; tests/test_process.py runs it without."""
    faults = {module: unix_only(module, tree) for module, tree in sources.items()}
    assert {module: names for module, names in faults.items() if names} == {
        ("process", name): ["fork"] for name in ("child", "copies")
    }


@pytest.mark.parametrize(
    "line",
    ["import rooflab.publish.site", "from rooflab import api", "from ..cli import main", "from rooflab import run"],
)
def test_an_import_from_above_is_noticed(line):
    assert wrong_way(("report", "plots"), ast.parse(f"def late():\n    {line}"))


@pytest.mark.parametrize("line", ["import fcntl", "os.fork()", "from signal import SIGALRM", "get_context('fork')"])
def test_a_unix_call_is_noticed(line):
    assert unix_only(("files",), ast.parse(line))


def test_no_module_shares_a_name_with_an_export_of_its_parent(sources):
    """Importing the module would replace the export, or the export would hide the module."""
    clashes = {module[0] for module in sources} & set(rooflab.__all__)
    for module, tree in sources.items():
        if module[-1] != "__init__":
            continue
        package = module[:-1]
        children = {other[len(package)] for other in sources if other[: len(package)] == package}
        exports = set()
        for node in tree.body:
            if isinstance(node, ast.FunctionDef | ast.ClassDef):
                exports.add(node.name)
            elif isinstance(node, ast.Assign):
                exports.update(target.id for target in node.targets if isinstance(target, ast.Name))
            elif isinstance(node, ast.ImportFrom) and node.module not in (None, ".".join(["rooflab", *package])):
                exports.update(alias.asname or alias.name for alias in node.names)
        clashes |= {".".join([*package, name]) for name in children & exports}
    assert clashes == set()


def test_every_command_is_a_public_function():
    commands = import_module("rooflab.cli.main").COMMANDS
    assert [name for name in commands if name not in rooflab.__all__ or not callable(getattr(rooflab, name))] == []
