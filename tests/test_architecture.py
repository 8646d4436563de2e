"""The import rules between packages, read from the source."""

import ast
import sys
from functools import cache

import pytest
from conftest import ROOT

# A package may import only itself and the packages of earlier layers.
LAYERS = [
    ["errors"],
    ["utils"],
    ["storage"],
    ["data"],
    ["models"],
    ["inference"],
    ["training"],
    ["smoothing", "abstention"],
    ["jobs"],
    ["reporting"],
    ["paperbook"],
    ["cli"],
]
LAYER_INDICES = {package: index for index, packages in enumerate(LAYERS) for package in packages}
MODULE_PATHS = {
    ".".join(path.relative_to(directory.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for directory in (ROOT / "paperlib", ROOT / "book/paperbook")
    for path in directory.rglob("*.py")
}
LAYERED_MODULES = sorted(MODULE_PATHS.keys() - {"paperlib", "paperlib.__main__"})
MATH_MODULES = """
    utils.stats utils.rng
    smoothing.noise smoothing.evidence smoothing.stopping smoothing.sequential smoothing.metrics
    smoothing.box_constraint smoothing.certificate_options
    abstention.subspaces abstention.least_distance abstention.attack abstention.linear abstention.tradeoff
    abstention.online
"""
BOOK_TOOLS = {"IPython", "nbformat", "pandas", "papermill", "sphinx", "sympy"}
PLOT_TOOLS = {"matplotlib", "seaborn"}


def get_package(module):
    return module.removeprefix("paperlib.").partition(".")[0]


@cache
def find_imports(module):
    """Return what `module` imports anywhere in its source: our modules, and other top-level packages."""
    imported = set()
    for node in ast.walk(ast.parse(MODULE_PATHS[module].read_text("utf-8"))):
        if isinstance(node, ast.Import):
            candidates = [(alias.name,) for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            candidates = [(f"{node.module}.{alias.name}", node.module) for alias in node.names]
        else:
            continue
        for names in candidates:
            imported.add(next((name for name in names if name in MODULE_PATHS), names[0].partition(".")[0]))
    return imported


def find_transitive_imports(module):
    imported = set()
    pending = [module]
    while pending:
        new_imports = find_imports(pending.pop()) - imported
        imported |= new_imports
        pending.extend(new_imports & MODULE_PATHS.keys())
    return imported


def test_top_level_has_only_entry_points_errors_and_packages():
    assert {path.stem for path in (ROOT / "paperlib").glob("*.py")} == {"__init__", "__main__", "errors"}
    assert {get_package(module) for module in LAYERED_MODULES} == LAYER_INDICES.keys()


def test_modules_import_only_earlier_layers():
    for module in LAYERED_MODULES:
        package = get_package(module)
        assert "paperlib" not in find_imports(module), module
        for other in map(get_package, find_imports(module) & MODULE_PATHS.keys()):
            assert other == package or LAYER_INDICES[other] < LAYER_INDICES[package], f"{module} imports {other}"


def test_imports_have_no_cycle():
    assert [module for module in MODULE_PATHS if module in find_transitive_imports(module)] == []


def test_only_book_commands_import_paperbook():
    importers = {
        module
        for module in MODULE_PATHS
        if module.startswith("paperlib") and any(name.startswith("paperbook") for name in find_imports(module))
    }
    assert importers == {"paperlib.cli.book"}


@pytest.mark.parametrize("module", MATH_MODULES.split())
def test_math_module_imports_no_torch_files_or_plots(module):
    imported = find_transitive_imports(f"paperlib.{module}")
    assert imported - MODULE_PATHS.keys() - sys.stdlib_module_names <= {"numpy", "scipy", "sklearn"}
    assert not imported & {"io", "json", "os", "pathlib", "paperlib.utils.progress"}


def test_library_imports_no_book_tools():
    for module in LAYERED_MODULES:
        layer_index = LAYER_INDICES[get_package(module)]
        if layer_index < LAYER_INDICES["paperbook"]:
            assert not find_imports(module) & BOOK_TOOLS, module
        if layer_index < LAYER_INDICES["reporting"]:
            assert not find_imports(module) & PLOT_TOOLS, module
