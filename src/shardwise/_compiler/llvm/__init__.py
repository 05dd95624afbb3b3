"""Writes an arranged program as LLVM, for any target.

`emit` walks the program, and leaves to a back end's `Worker` how the function is called
and where its members come from. `jit` turns the text into a target's machine code.
"""
