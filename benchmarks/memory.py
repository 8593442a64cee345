"""The memory of a command with all its processes."""

import contextlib

import psutil

from meshfit.units import GIB


def pss_gib(process):
    """Shared pages count once. Reading it walks the page tables, which slows the command down."""
    with contextlib.suppress(psutil.Error):
        family = [process, *process.children(recursive=True)]
        return sum(each.memory_full_info().pss for each in family) / GIB
    return 0.0
