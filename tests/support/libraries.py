"""Checks of an exported library's file."""

import re
import subprocess


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()


def assert_needs_only_glibc_2_17(library):
    """With any headers: those of glibc 2.38 give scanf and strtol new names."""
    symbols = run("readelf", "--dyn-syms", "--wide", library)
    assert max(map(int, re.findall(r"@GLIBC_2\.(\d+)", symbols))) <= 17
    assert not re.findall(r"UND \w*(?:scanf|strtou?[li])\w*", symbols)
