"""Show the CPU, instruction set, threads, backends, versions and folders."""

import argparse
import platform
from importlib import metadata

from tvm_ops.machine.detection import cpu_name, host_machine
from tvm_ops.planning import records
from tvm_ops.runtime import cache
from tvm_ops.runtime.threads import get_num_threads
from tvm_ops.runtime.toolchain import c_compiler


def configure(parser: argparse.ArgumentParser) -> None:
    pass


def run(args: argparse.Namespace) -> None:
    from tvm_ops import dnnl

    machine = host_machine()
    shipped, own = records.shipped_file(machine.isa), records.user_file()
    facts = {
        "CPU": cpu_name(),
        "ISA": machine.isa + ("" if machine.name == machine.isa else f" ({machine.name})"),
        "threads": get_num_threads(),
        "backend tvm": f"TVM {_version('apache-tvm')}",
        "backend dnnl": f"oneDNN {dnnl.version() or 'not installed'}",
        "C compiler": _c_compiler(),
        "Python": platform.python_version(),
        **{package: _version(package) for package in ("tvm-ops", "numpy", "torch")},
        "kernel cache": cache.folder(),
        "user records": f"{len(records.latest(own))} in {own}",
        "shipped records": f"{len(records.latest(shipped))} in {shipped}",
    }
    for name, fact in facts.items():
        print(f"{name:17}{fact}")


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def _c_compiler() -> str:
    try:
        return " ".join(c_compiler())
    except RuntimeError as error:
        return str(error)
