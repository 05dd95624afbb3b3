"""Runs a kernel's PTX on the CPU, an instruction at a time.

So it checks what LLVM's PTX back end did, and the CPU flushes nothing by itself. Every
access must be aligned, and to memory that is read-only or that no other thread uses.
"""

import re
from string import Template

from shardwise._compiler.llvm.text import I64, Operand, Writer, constant

from . import arena
from .host import FIELDS, Built
from .instructions import definition, dtype_of, from_register, to_register

_LOAD, _STORE, _READ_ONLY = range(3)
_ACCESS = Template("""
@nowhere = internal global [4 x i64] zeroinitializer

; Tables and the stack lie outside the arena. A bad access goes to `@nowhere`.
define internal ptr @access(ptr %thread, i64 %address, i64 %bytes, i64 %how) {
entry:
  %pointer = inttoptr i64 %address to ptr
  %start = call i64 @field(ptr %thread, i64 $start)
  %size = call i64 @field(ptr %thread, i64 $size)
  %offset = sub i64 %address, %start
  %skew = urem i64 %address, %bytes
  %aligned = icmp eq i64 %skew, 0
  br i1 %aligned, label %where, label %bad
where:
  %inside = icmp ult i64 %offset, %size
  br i1 %inside, label %whose, label %good
whose:
  %table = call i64 @field(ptr %thread, i64 $users)
  %users = inttoptr i64 %table to ptr
  %number = call i64 @field(ptr %thread, i64 $number)
  %short = trunc i64 %number to i16
  %me = add i16 %short, $OWNED
  %end = add i64 %offset, %bytes
  %reads = icmp ne i64 %how, $STORE
  %may.change = icmp ne i64 %how, $READ_ONLY
  br label %byte
byte:
  %k = phi i64 [%offset, %whose], [%next, %allowed]
  %at = getelementptr i16, ptr %users, i64 %k
  %before = load i16, ptr %at
  %free = icmp eq i16 %before, $FREE
  %user = select i1 %free, i16 %me, i16 %before
  store i16 %user, ptr %at
  %mine = icmp eq i16 %user, %me
  %fixed = icmp eq i16 %user, $READABLE
  %as.owner = and i1 %mine, %may.change
  %as.reader = and i1 %fixed, %reads
  %fine = or i1 %as.owner, %as.reader
  br i1 %fine, label %allowed, label %bad
allowed:
  %next = add i64 %k, 1
  %more = icmp ult i64 %next, %end
  br i1 %more, label %byte, label %good
good:
  ret ptr %pointer
bad:
  %which = select i1 %aligned, i64 3, i64 2
  call void @trouble(ptr %thread, i64 %which)
  ret ptr @nowhere
}
""").substitute(FIELDS | vars(arena), STORE=_STORE, READ_ONLY=_READ_ONLY)

_TABLE = re.compile(r"\.global \.align (\d+) \.b8 (\w+)\[(\d+)\](?: = \{([^}]*)\})?;")
_FUNCTION = re.compile(
    r"^(?:\.visible )?\.(entry|func)\s+(\([^)]*\))?\s*([\w$]+)\(([^)]*)\)"
    r"\s*(?:\.maxntid \d+\s*)?\{(.*?)^\}",
    re.MULTILINE | re.DOTALL,
)
_STATEMENT = re.compile(r"[\s{}]*(?:([\w$]+):|(?:@(!?)(%\w+)\s+)?([\w.]+)([^;]*);)")
_OPERAND = re.compile(r"\{[^}]*\}|\([^)]*\)|[^,\s]+")
_MOVE = re.compile(
    r"(ld|st)(?:\.(param|global|local))?(\.nc)?(?:\.v[248])?\.([bsuf](?:8|16|32|64))"
)


def _parts(operand):
    return re.findall(r"[^\s,(){}]+", operand)


class _Function(Writer):
    def __init__(self, module, tables):
        super().__init__()
        self.globals, self.addresses = module, {name: f"@{name}" for name in tables}
        self.registers = {}

    def register(self, name):
        if name not in self.registers:
            slot = self.registers[name] = self.name()
            self.slots += [f"{slot} = alloca i64", f"store i64 -1, ptr {slot}"]
        return self.registers[name]

    def field(self, name):
        text = f"call i64 @field(ptr %thread, i64 {FIELDS[name]})"
        return Operand(self.let(text), I64)

    def get(self, operand):
        if found := re.fullmatch(r"0[fd]([0-9A-F]+)|0x([0-9A-Fa-f]+)U?", operand):
            return constant(int(found[1] or found[2], 16), I64)
        if re.fullmatch(r"-?\d+", operand):
            return constant(int(operand), I64)
        if found := re.fullmatch(r"%(ctaid|ntid|tid)\.x", operand):
            return self.field(found[1])
        if operand == "%nctaid.y":
            return constant(1, I64)
        if operand in self.addresses:
            text = f"ptrtoint ptr {self.addresses[operand]} to i64"
            return Operand(self.let(text), I64)
        assert re.fullmatch(r"%?[\w$]+", operand), operand
        return self.load(self.register(operand), I64)

    def put(self, name, x):
        self.store(x, self.register(name))

    def address_of(self, operand):
        base, _, offset = operand.strip("[]").partition("+")
        assert -(2**31) <= int(offset or 0) < 2**31
        return self.binary("add", self.get(base), int(offset or 0))

    def move(self, way, space, read_only, t, operands):
        dtype = dtype_of(t)
        values, place = operands if way == "ld" else operands[::-1]
        if space == "param":
            target, source = (name.strip("[]") for name in operands)
            x = from_register(self, self.get(source), dtype)
            self.put(target, to_register(self, x))
            return
        names = _parts(values)
        how = _READ_ONLY if read_only else _LOAD if way == "ld" else _STORE
        access = f"{self.address_of(place)}, i64 {len(names) * dtype.itemsize}"
        first = self.let(f"call ptr @access(ptr %thread, {access}, i64 {how})")
        for k, name in enumerate(names):
            at = self.address(first, "i8", constant(k * dtype.itemsize, I64))
            if way == "ld":
                self.put(name, to_register(self, self.load(at, dtype)))
            else:
                self.store(from_register(self, self.get(name), dtype), at)

    def repack(self, bits, target, source):
        """`mov` joins or splits a register's parts, the least significant first."""
        targets, sources = _parts(target), _parts(source)
        step, whole = bits // len(sources), constant(0, I64)
        for k, name in enumerate(sources):
            part = self.binary("and", self.get(name), 2**step - 1)
            whole = self.binary("or", whole, self.binary("shl", part, k * step))
        for k, name in enumerate(targets):
            self.put(name, self.binary("lshr", whole, k * bits // len(targets)))

    def end_block(self, instruction):
        self.do(instruction)
        self.start(self.name("next"))

    def instruction(self, opcode, operands):
        if found := _MOVE.fullmatch(opcode):
            self.move(*found.groups(), operands)
        elif re.fullmatch(r"mov\.b(32|64)", opcode) and "{" in "".join(operands):
            self.repack(int(opcode[5:]), *operands)
        elif opcode in ("bra", "bra.uni"):
            self.end_block(f"br label %{operands[0]}")
        elif opcode in ("ret", "exit"):
            self.end_block(f"ret {self.get('func_retval0')}")
        elif opcode == "trap":
            self.do("call void @trouble(ptr %thread, i64 1)")
            self.end_block("ret i64 0")
        elif opcode == "call.uni":
            *results, name, arguments = operands
            listed = ", ".join(
                ["ptr %thread", *map(str, map(self.get, _parts(arguments)))]
            )
            x = Operand(self.let(f'call i64 @"{name}"({listed})'), I64)
            for result in _parts("".join(results)):
                self.put(result, x)
        elif opcode == "atom.global.add.u32":
            at = self.let(f"inttoptr {self.address_of(operands[1])} to ptr")
            x = from_register(self, self.get(operands[2]), dtype_of("u32"))
            old = x._replace(text=self.let(f"atomicrmw add ptr {at}, {x} monotonic"))
            self.do(f"call void @meet(ptr %thread, ptr {at})")
            self.put(operands[0], to_register(self, old))
        elif opcode == "activemask.b32":
            mask = Operand(self.let("call i32 @together(ptr %thread)"), dtype_of("b32"))
            self.put(operands[0], to_register(self, mask))
        else:
            self.globals |= definition(opcode)
            listed = ", ".join(map(str, map(self.get, operands[1:])))
            x = Operand(self.let(f'call i64 @"{opcode}"({listed})'), I64)
            self.put(operands[0], x)

    def statement(self, label, negated, guard, opcode, rest):
        if label:
            self.jump(label)
            self.start(label)
        elif opcode == ".local":
            alignment, name, size = re.search(
                r"(\d+) \.b8\s+(\w+)\[(\d+)", rest
            ).groups()
            self.addresses[name] = slot = self.name()
            self.slots.append(f"{slot} = alloca [{size} x i8], align {alignment}")
        elif guard:
            labels = self.name("taken"), self.name("passed")
            test = from_register(self, self.get(guard), dtype_of("pred"))
            self.fork(test, *(labels[::-1] if negated else labels))
            self.start(labels[0])
            self.instruction(opcode, _OPERAND.findall(rest))
            self.jump(labels[1])
            self.start(labels[1])
        elif opcode not in (".reg", ".param", ".pragma"):
            self.instruction(opcode, _OPERAND.findall(rest))


def translated(ptx):
    """The LLVM text for the CPU. It raises for an instruction that is not reviewed."""
    ptx, module, tables = re.sub(r"//.*", "", ptx), {}, []
    assert ".extern" not in ptx
    for alignment, name, size, listed in _TABLE.findall(ptx):
        data = bytes(map(int, re.findall(r"\d+", listed))).ljust(int(size), b"\0")
        text = "\\" + data.hex("\\")
        module[name] = (
            f'@{name} = private constant [{size} x i8] c"{text}", align {alignment}'
        )
        tables.append(name)
    for kind, _, name, listed, body in _FUNCTION.findall(ptx):
        w, parameters = (
            _Function(module, tables),
            re.findall(r"([\w$]+)\s*(?:,|$)", listed),
        )
        with w.aside():
            for k, parameter in enumerate(parameters):
                x = Operand(f"%x{k}", I64)
                if kind == "entry":
                    x = w.load(w.address("%parameters", "i64", constant(k, I64)), I64)
                w.put(parameter, x)
            assert not _STATEMENT.sub("", body).strip("{} \t\n")
            for statement in _STATEMENT.findall(body):
                w.statement(*statement)
            values = [f"i64 %x{k}" for k in range(len(parameters))]
            head = f'@"{name}"({", ".join(["ptr %thread", *values])})'
            head = "@body(ptr %parameters, ptr %thread)" if kind == "entry" else head
            head = f"define internal i64 {head} noinline optnone {{"
            module[name] = w.function(head, constant(0, I64))
    return "\n".join([_ACCESS, *module.values()])


def emulated(kernel):
    return Built(translated(kernel.ptx), flushing=False)
