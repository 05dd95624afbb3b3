"""What can be worked out about a program, without changing it.

`arrangement` gathers what the emitter needs from the others: which loops fill the lanes
(`spreading`), what differs between lanes (`uniformity`), where buffers lie
(`lifetimes`) and how lanes meet them (`access`). `cost` compares ways to run code.
"""
