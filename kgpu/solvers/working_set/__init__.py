"""Working sets with shrinking, for problems too large to be one block.

A *round* takes steps on a working set, and updates the gradient of the *active* variables: those near
the margin, which are kept at the front of the arrays. An *epoch* is a run of rounds. At its end the other
variables catch up, and a *review* judges the whole problem and picks the next active set.

A change to the gradient that needs new kernel values is written down as a *debt* and paid in one place, a
few tiles at a time. That keeps the program small, and lets the driver stop between any two steps.

Kernel values are float32 for as long as that makes progress. Each variable carries its *doubt*, a bound on
the error that rounding has left in its gradient. A review that cannot decide within the doubt has the
gradients in question recomputed in float64.
"""
