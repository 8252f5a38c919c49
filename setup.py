"""Compile the modules on the message path with mypyc, where that is possible.

Each of them says so in a comment below its docstring.

AMQP_SERVER_COMPILE is `auto` (compile if there is a working C compiler), `always` or `never`.
An editable install is never compiled, because the built modules would hide edits to the source.
"""

import glob
import os
import sys
import sysconfig
import tempfile
from pathlib import Path

from setuptools import Distribution, Extension, setup
from setuptools.errors import CCompilerError, ExecError, PlatformError

COMPILED_MARK = "\n# Compiled with mypyc.\n"


def can_compile() -> bool:
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "probe.c")
        source.write_text("#include <Python.h>\n")
        probe = Distribution({"ext_modules": [Extension("probe", [str(source)])]})
        command = probe.get_command_obj("build_ext")
        command.build_lib = command.build_temp = folder
        try:
            probe.run_command("build_ext")
        except (CCompilerError, ExecError, PlatformError, OSError):
            return False
    return True


def extensions() -> list[Extension]:
    mode = os.environ.get("AMQP_SERVER_COMPILE", "auto")
    if mode not in ("auto", "always", "never"):
        sys.exit(f"AMQP_SERVER_COMPILE must be auto, always or never, not {mode!r}")
    if mode == "never" or "bdist_wheel" not in sys.argv:
        return []
    if mode == "auto" and (sysconfig.get_config_var("Py_GIL_DISABLED") or not can_compile()):
        return []
    from mypyc.build import mypycify

    sources = sorted(glob.glob("amqp_server/**/*.py", recursive=True))
    paths = [path for path in sources if COMPILED_MARK in Path(path).read_text("utf-8")]
    flags = ["--config-file=", "--ignore-missing-imports", "--follow-imports=silent"]
    return mypycify([*flags, *paths], opt_level="2", debug_level="0", group_name="amqp_server._hot")


# A fresh build folder each time: files left by one kind of build must not end up in another.
with tempfile.TemporaryDirectory() as build_folder:
    setup(ext_modules=extensions(), options={"build": {"build_base": build_folder}})
