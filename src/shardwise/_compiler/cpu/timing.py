"""When threads are worth their cost, for `teams.ll` and `sharing`. All in nanoseconds.

None of these changes a result. `benchmarks/threads.py` measures what they stand for.
"""

# The least work that is worth handing to a helper which is already waiting.
PART = 1_500
# What it costs for a byte to be used on another core than the one that has it.
TRADED_BYTE = 0.11
# The least that is worth waking a thread for, unless more of the kind follows.
WAKING = 15_000
# What a leader spends on waking one helper: a system call.
SUMMONS = 2_000
# The least that is worth moving a helper for, if it wakes on the leader's core.
MOVING = 200_000
# From this much on, work waits in the pool's queue for as long as it takes.
LONG = 1_000_000
# The work in each of a thread's claims of members.
CLAIM = 7_500
# The most, since a thread may poll only between two claims.
LONGEST_CLAIM = 2_000_000
# Less shared work than this is repeated by each thread, into its own cache.
SHARED_ONCE = 30_000

# A part is cut into rounds of about this length, which others take after their own.
ROUND = 20_000
MOST_ROUNDS = 16

# How long a helper lingers. Between calls, XLA may have work of its own for the thread.
WITHIN_CALLS = 300_000
BETWEEN_CALLS = 50_000
# How many pauses, of 10 to 40 each, a thread spins for before it offers its core.
HELPER_TURNS = 200
LEADER_TURNS = 2_000

# A team whose helpers have cost more time than they saved rests for a multiple of that.
MOST_CREDIT = 10_000_000
MOST_DEBT = 300_000
REST_RATIO = 8
LONGEST_REST = 30_000_000

# How long a device that is to stop waits for the others, and how long it then goes on,
# since they may be waiting for it in a collective.
PARKING = 80_000_000
UNPARKED = 20_000_000
# How long one that has finished waits for others, once no kernel is running.
MEETING = 250_000_000
# How long a Ctrl-C that comes between two kernels waits for the second.
EXPECTING = 100_000_000
