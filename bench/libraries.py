"""The libraries under test, and the interpreter that runs each.

A peer's interpreter may lack JAX and may ignore `__lazy_modules__`. So a module whose functions run there
gets kgpu from `load`, and never by an import statement.
"""

import importlib
import importlib.util
import os
import shutil
import subprocess
import sys

import numpy as np

# oneDAL comes first: it is usually the faster, and so sets the other's time limit.
PEERS = {"onedal": "sklearnex.svm", "sklearn": "sklearn.svm", "torchkm": "torchkm"}
MODULES = {"kgpu": "kgpu"} | PEERS


def load(library):
    """The module that has the library's SVMs."""
    return importlib.import_module(MODULES[library])


def fastest_input(library, X):
    """oneDAL is fastest on float32, which is converted outside the timing."""
    return X.astype(np.float32) if library == "onedal" else X


def with_kgpu(peers):
    return {"kgpu": sys.executable} | peers


def find_peers(usable, asked, pythons):
    """By peer, its interpreter. If `asked` is None: the usable ones that are installed or in `pythons`."""
    if asked is None:
        asked = [
            peer
            for peer in usable
            if peer in pythons or importlib.util.find_spec(PEERS[peer].partition(".")[0])
        ]
    return {
        peer: _checked(peer, pythons.get(peer, sys.executable))
        for peer in PEERS
        if peer in asked and peer in usable
    }


def _checked(peer, python):
    if not (path := shutil.which(os.path.expanduser(python))):
        raise ValueError(f"--python {peer}={python}: no such interpreter")
    done = subprocess.run([path, "-c", f"import {PEERS[peer]}"], capture_output=True, text=True)
    if done.returncode:
        reason = (done.stderr.splitlines() or [f"exit status {done.returncode}"])[-1]
        raise ValueError(
            f"{python} cannot import {peer} ({reason}). "
            f"Install it, or name an interpreter that has it with --python {peer}=PATH"
        )
    return os.path.abspath(path)  # Following links would leave a virtual environment.
