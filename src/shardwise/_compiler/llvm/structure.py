"""Loops and branches in LLVM's terms: labels and phis."""

from collections.abc import Callable, Sequence

from .text import Operand, Writer, phi_text

Body = Callable[[list[Operand]], tuple[Operand, Sequence[Operand]]]


def do_while(w: Writer, initial: Sequence[Operand], body: Body) -> list[Operand]:
    """Runs `body`, which returns whether to go on and its carries, at least once."""
    before, head, after = w.label, w.name("loop"), w.name("after")
    w.jump(head)
    w.start(head)
    slot, params = w.reserve(), [x._replace(text=w.name()) for x in initial]
    again, following = body(params)
    w.lines[slot] = "\n".join(
        f"{param.text} = {phi_text((first, before), (then, w.label))}"
        for param, first, then in zip(params, initial, following, strict=True)
    )
    w.fork(again, head, after)
    w.start(after)
    return list(following)


def count(
    w: Writer,
    start: Operand,
    stop: Operand,
    body: Callable[[Operand, list[Operand]], Sequence[Operand] | None],
    initial: Sequence[Operand] = (),
    step: int = 1,
) -> list[Operand]:
    """A counted loop, where `start` is less than `stop`."""
    ends = start.text, stop.text
    if all(map(str.isdigit, ends)) and int(start.text) + step >= int(stop.text):
        # LLVM's back end would keep a loop of one trip, such as a tile's, as a loop.
        return list(body(start, list(initial)) or ())

    def trip(carries: list[Operand]) -> tuple[Operand, list[Operand]]:
        following = body(carries[0], carries[1:]) or ()
        index = w.binary("add nuw nsw", carries[0], step)
        return w.compare("slt", index, w.bound(stop)), [index, *following]

    return do_while(w, [start, *initial], trip)[1:]


def trap_if(w: Writer, condition: Operand) -> None:
    def trap() -> None:
        w.call("llvm.trap", "void")

    either(w, condition, trap)


def only_if(w: Writer, condition: Operand, rare: Callable[[], None]) -> None:
    """A branch that is hardly ever taken, and has no results."""
    yes, after = w.name("yes"), w.name("after")
    w.fork(condition, yes, after, rare=True)
    w.start(yes)
    rare()
    w.jump(after)
    w.start(after)


def return_if(w: Writer, condition: Operand) -> None:
    leave, after = w.name("leave"), w.name("after")
    w.fork(condition, leave, after, rare=True)
    w.start(leave)
    w.do("ret void")
    w.start(after)


def either(
    w: Writer,
    condition: Operand,
    yes: Callable[[], Sequence[Operand] | None],
    no: Callable[[], Sequence[Operand] | None] = list,
    rare: bool = False,
) -> list[Operand]:
    labels, after, ends = (w.name("yes"), w.name("no")), w.name("after"), []
    w.fork(condition, *labels, rare=rare)
    for label, body in zip(labels, (yes, no)):
        w.start(label)
        results = body() or ()
        ends.append([(x, w.label) for x in results])
        w.jump(after)
    w.start(after)
    return [w.phi(*sources) for sources in zip(*ends, strict=True)]
