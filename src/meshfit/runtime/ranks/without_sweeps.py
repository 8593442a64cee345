"""Importing this turns the garbage collector off, until a rank begins its work.

While torch and transformers are imported, its sweeps take a fifth of the time and free little.
"""

import gc

gc.disable()
