"""Each folder uses only those before it, as docs/architecture.md lists them."""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]

# A star stands for a folder for each format or each GPU architecture.
CORE = [
    *("core", "quant", "layout", "io", "model"),
    *("formats/common", "formats/floats", "formats/block_fp8", "formats/*", "formats"),
    *("convert", "routing", "cpu"),
    *("cuda/runtime", "cuda/common", "cuda/rounding", "cuda/*", "cuda"),
    *("parallel", "moe", "api"),
]
PYTHON = [
    *("_core", "_lazy", "_terminal", "_progress", "_sizes", "_hub", "_sources", "_writing"),
    *(
        "_torch",
        "_parallel",
        "_experts",
        "_linear",
        "_engines",
        "_hf",
        "_calibration",
        "_tasks",
        "_bench",
        "_cli",
    ),
    *("__main__", "__init__"),
]


def place(folder):
    return CORE.index(folder if folder in CORE else f"{folder.partition('/')[0]}/*")


def may_include(user, used):
    """Only its table sees into the folder of a format, or of an architecture."""
    if user == used:
        return True
    area, _, name = used.partition("/")
    is_own = area in ("formats", "cuda") and name not in ("", "common", "runtime", "rounding")
    return place(used) < place(user) and (not is_own or user.partition("/")[0] == area)


@pytest.mark.parametrize(
    ("user", "used", "expected"),
    [
        ("formats", "formats/packed", True),
        ("formats/tensorrt", "formats/block_fp8", True),
        ("io", "model", False),
        ("convert", "formats/fastdeploy", False),
        ("formats/packed", "formats/fastdeploy", False),
        ("formats/packed", "formats", False),
        ("moe", "cuda/sm90", False),
        ("cuda/common", "cuda/sm90", False),
    ],
)
def test_the_rule(user, used, expected):
    assert may_include(user, used) == expected


def test_the_cores_folders_depend_in_one_direction():
    source = ROOT / "src"
    includes = [
        (path.relative_to(source), Path(header))
        for path in source.glob("*/**/*.*")
        for header in re.findall(r'^#include "(?!moeq/)(.+)"', path.read_text(), re.MULTILINE)
    ]
    assert len(includes) > 100
    assert not [
        f"{path} includes {header}"
        for path, header in includes
        if not may_include(str(path.parent), str(header.parent))
    ]


def imported_parts(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        else:
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        yield from (name.split(".")[1] for name in names if name.startswith("moeq._"))


def test_the_packages_parts_depend_in_one_direction():
    package = ROOT / "python" / "moeq"
    imports = [
        (path.relative_to(package), part)
        for path in package.rglob("*.py")
        for part in imported_parts(path)
        if part != "__version__"
    ]
    assert len(imports) > 100
    assert not [
        f"{path} imports {part}"
        for path, part in imports
        if PYTHON.index(part) > PYTHON.index(path.parts[0].removesuffix(".py"))
    ]
