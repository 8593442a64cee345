"""Prompts of a trace's lengths, which share their starts only where the trace says so."""

import hashlib

from meshfit.serving.trace import Trace

# After a space, each is one token for the usual tokenizers, so a prompt's words count its tokens.
_TEXT = """
    air all area arm art back bad bed big bit blue body book box boy call car care case cat city
    class cold cut dark day deep dog door down early end eye face fact far few field fire fish
    food foot form free full game girl good great green group hand hard head heart help high home
    hot hour house idea job key kind land large last late law left level life light line list long
    love low man map mind money month name near new night note old open page paper part place plan
    play point power real red rest right river road rock room run sea short side small sound state
    story sun table team time top town tree true view wall water week white word work
"""
WORDS = _TEXT.split()
_BY_BYTE = [f" {WORDS[byte % len(WORDS)]}" for byte in range(256)]


def prompt(trace: Trace, index: int, salt: str) -> str:
    """Another `salt` gives other words, so that a server has cached none of them."""
    tokens, size = trace.input_tokens[index], trace.prefix_block_tokens
    blocks = trace.prefixes[index] if trace.prefixes else ()
    parts = [
        _words(f"{salt} block {name}", min(size, tokens - start))
        for start, name in zip(range(0, tokens, size), blocks, strict=False)
    ]
    return "".join(parts) + _words(f"{salt} request {index}", max(0, tokens - size * len(blocks)))


def _words(key: str, count: int) -> str:
    """Fewer words for the same key are the start of more."""
    return "".join(map(_BY_BYTE.__getitem__, hashlib.shake_128(key.encode()).digest(count)))
