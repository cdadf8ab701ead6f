"""The memory layout and constants that the shared-memory kernel and its Python caller agree on.

A segment holds one *lane* for each member. A lane is a preamble and two *slots* (double buffering);
a slot is a header and data. In one *step* every member fills its slot, stamps it with the step's number, waits
for everyone's stamp, and reads. Nobody can be two steps ahead, so a slot is never refilled while it is being read.

Where data goes from one member to one other, the two trade places every second step, so that each writes to the cache
lines that it has just read and already holds. That halves the traffic between cores.
"""

# Bytes. What different ranks write stays on different pairs of cache lines, which x86 fetches together.
LINE = 128
PREAMBLE = 2 * LINE
HEADER = LINE
VECTOR = 64

# Words of a lane's preamble, and of a slot's header.
ASLEEP, READY = 0, LINE // 8
STAMP, STAMPED_SIGNATURE, STAMPED_CHECKSUM, MORE = range(4)

# Words of the *command*, a private array that holds a call's arguments and its progress.
BASE, MEMBERS, ME, LANE, CAPACITY, FUTEX, SPIN_TIME, FINISHED, POSTED, SECONDS, NANOSECONDS = range(11)
# Set ARRIVAL to WANTED, and it becomes the monotonic time at which all members were there. LATE is the last awaited.
LATE, ARRIVAL, WANTED = 11, 12, -1
SCRATCH = 16
STEP, MODE, SIGNATURE, CHECKSUM, KIND, ROWS, TABLE = range(24, 31)

# Words of a row of the command's table.
SOURCE, SOURCE_BYTES, TARGET, TARGET_BYTES, ROW = range(5)

# Modes, and what the rows are in each.
ALL_REDUCE = 0  # a row for each tensor; every member reduces everything
ALL_REDUCE_IN_PARTS = 1  # the same rows; every member reduces one part, and a second step shares the parts
ALL_GATHER = 2  # a target for each member, and one source in the first row
ALL_TO_ALL = 3  # a source and a target for each member
REDUCE_SCATTER = 4  # a source for each member, and one target in the first row
ARRIVE = 5  # no step: report whether all members reach their next call within the spin time

# Results. After WAITING, running the same command again resumes it.
DONE, WAITING, MISMATCH, NO_STORAGE = range(4)

# A kind is an index into this list.
KINDS = [
    (dtype, op)
    for dtype in ("float32", "float64", "bfloat16", "int32", "int64")
    for op in ("sum", "max", "min", "prod")
]
