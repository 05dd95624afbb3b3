"""What can be worked out about a program, without changing it.

Given the loops that fill the lanes (`spreading` finds some), `arrangement` gathers what
the emitter needs: what differs between lanes (`uniformity`), where buffers lie
(`lifetimes`) and how lanes meet them (`access`). `cost` compares ways to run code.
"""
