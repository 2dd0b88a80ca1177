"""Sends what `torch.utils.cpp_extension` would give nvcc to our build. An extension with no CUDA stays torch's.

The user may have imported `load_inline` already, so it is the functions behind it that are replaced.
"""

import inspect
import os
import shlex
import sys
from pathlib import Path
from typing import Any

from notebook_harness.cuda.compile import toolchain
from notebook_harness.cuda.patches import Patches

#: Stands for torch's own build folder, which is made only if torch is to build.
_UNDECIDED = "/build folder to be chosen"


def install(patches: Patches) -> None:
    module = sys.modules["torch.utils.cpp_extension"]
    choose_folder, write, build = module._get_build_directory, module._maybe_write, module._jit_compile
    #: The pieces of each file that `load_inline` would have written.
    unwritten: dict[str, list[str]] = {}

    def folder(name: str, verbose: bool) -> str:
        is_loading = sys._getframe(1).f_code.co_name in ("load", "load_inline")
        return f"{_UNDECIDED}/{name}" if is_loading else str(choose_folder(name, verbose))

    def hold(file: str, content: str) -> None:
        if (caller := sys._getframe(1)).f_code.co_name != "load_inline":
            return write(file, content)
        lists = (caller.f_locals.get(name) or () for name in ("cpp_sources", "cuda_sources"))
        unwritten[file] = next((list(pieces) for pieces in lists if "\n".join(pieces) == content), [content])
        return None

    def jit_compile(*arguments: Any, **options: Any) -> Any:
        given = inspect.signature(build).bind(*arguments, **options).arguments
        sources = [os.fspath(source) for source in given["sources"]]
        inline = {source: unwritten.pop(source) for source in sources if source in unwritten}
        if given["with_cuda"] or any(source.endswith((".cu", ".cuh")) for source in sources):
            return _load(given, sources, inline)
        if (before := os.fspath(given["build_directory"])).startswith(_UNDECIDED):
            given["build_directory"] = choose_folder(given["name"], given["verbose"])
        moved = {source: str(Path(given["build_directory"], Path(source).relative_to(before))) for source in inline}
        for source, pieces in inline.items():
            write(moved[source], "\n".join(pieces))
        return build(**given | {"sources": [moved.get(source, source) for source in sources]})

    for name, replacement in {
        "_get_build_directory": folder,
        "_maybe_write": hold,
        "_jit_compile": jit_compile,
    }.items():
        patches.set(module, name, replacement)
    if not toolchain.why_unavailable():
        patches.set(module, "CUDA_HOME", str(toolchain.home()))
    else:
        patches.set(module, "_join_cuda_home", lambda *_: toolchain.require("a CUDA extension"))
    patches.set(module.BuildExtension, "run", _building_into_the_cache(module.BuildExtension.run))


def _load(given: dict[str, Any], sources: list[str], inline: dict[str, list[str]]) -> Any:
    from notebook_harness.cuda.virtual.extensions import Extension

    def words(option: str) -> list[str]:
        return shlex.split(" ".join(given[option] or ()))  # torch hands them to a shell

    folders = [f"-I{Path(folder).absolute()}" for folder in given["extra_include_paths"] or ()]
    extension = Extension(
        given["name"],
        [source if source in inline else str(Path(source).resolve()) for source in sources],
        [*folders, *words("extra_cflags")],
        [*folders, *words("extra_cuda_cflags")],
        words("extra_ldflags"),
        inline,
    )
    return extension.imported() if given["is_python_module"] else extension.loaded()


def _building_into_the_cache(run: Any) -> Any:
    """For `python setup.py build_ext`, whose usual output a real GPU's process might load."""

    def build_extensions(command: Any) -> None:
        from setuptools.errors import PlatformError

        from notebook_harness.cuda.virtual.extensions import Extension

        with_cuda = [e for e in command.extensions if any(os.fspath(source).endswith(".cu") for source in e.sources)]
        if with_cuda and any(name.startswith(("bdist", "install")) for name in command.distribution.commands):
            raise PlatformError(
                f"on the virtual GPU, {with_cuda[0].name} is built into notebook-harness's cache, so a wheel or an "
                "installed copy would lack it. Import the package from its source folder, or use pip install -e there."
            )
        for extension in with_cuda:
            Extension.declared(extension).library()
            print(f"built {extension.name} into notebook-harness's cache: import it on the virtual GPU")
        command.extensions = [extension for extension in command.extensions if extension not in with_cuda]
        if command.extensions:
            run(command)

    return build_extensions
