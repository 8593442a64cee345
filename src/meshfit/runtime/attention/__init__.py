"""Attention over a row of packed documents, none of which sees another.

Shapes: T tokens, B documents of one length, H query heads, K key heads, D a head's width.
"""
