"""The numbers and tables that Python and the kernels share."""

import numpy as np

# What a Feature holds, by its field number. STEPS stands for the Features of a feature list.
ABSENT, BYTES, FLOATS, INTS, STEPS = range(5)
LIST_NAMES = {BYTES: "bytes", FLOATS: "float", INTS: "int64"}

# The two maps of a SequenceExample, by their field numbers. An Example has only the first.
CONTEXT, FEATURE_LISTS = 1, 2

(
    FINE,
    MALFORMED,
    MISSING,
    OTHER_SECTION,
    WRONG_KIND,
    WRONG_COUNT,
    WRONG_SIZE,
    OUT_OF_RANGE,
    UNKNOWN_KEY,
) = range(9)

# A key to look for, as a span of the buffer of names.
KEY = np.dtype([(name, np.int64) for name in ("section", "start", "stop")])

# How to read one key's list in every record.
COLUMN = np.dtype(
    [
        (name, np.int64)
        for name in (
            "key",
            "mistaken",  # the same name in the other section, or -1
            "kind",
            "copied",  # whether a bytes value is copied, or is stored as its start and stop
            "itemsize",  # of one stored value
            "low",
            "high",
            "group",  # values an element
            "least",  # elements a row
            "most",
            "kept",  # the most elements to store
            "ragged",  # whether rows lie back to back, and are as long as their counts already say
            "required",
            "absent_count",
        )
    ]
)

# The fields of a column's row in the table of outputs. The first three give its memory.
VALUES_AT, VALUES_SIZE, COUNTS_AT, FILLED, ABSENCES = range(5)

SCRATCH_BYTES = 8 * 512
