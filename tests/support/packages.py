"""Installs a published package for the tests, without its dependencies, once in a run."""

import subprocess
import sys

from support.store import made_once


def installed(requirement):
    """Returns the folder that holds a pinned package, such as `pytorch-crf==0.7.2`.

    To import the package, give the folder to `monkeypatch.syspath_prepend`.
    """

    def install(folder):
        options = "--quiet", "--no-deps", "--no-compile", "--only-binary", ":all:"
        command = sys.executable, "-m", "pip", "install", *options, "--target", folder, requirement
        subprocess.run(command, check=True)

    return made_once(("package", requirement), install)
