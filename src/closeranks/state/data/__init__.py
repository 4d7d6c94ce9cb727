"""Draws batches from `data=`, and finds the place in the data again. docs/data.md has the user's view.

`Feed` serves the step loop. It counts steps, and leaves single batches to a `Cursor`, which records how each
pass began and what the script changed since. A `Reader` reads one pass, and there is one for each strategy:

    indexed   a map-style DataLoader: skip the indices, and give each worker its RNG state back
    stateful  a loader or a stream with `state_dict`: load a recent state
    reader    anything else: read the pass again

No strategy is trusted. In `search`, each starts from an `Anchor` a little before the place and draws up to
it, and the checksum of the last batch is the proof. If that fails, the next strategy is tried.
If the script has changed the data since the pass began, `origins` first puts it back as it was then.
Two checks go on after the search: `ledger` compares the batches of repeated steps with the first ones, and
`stale_tensors` catches a new worker that reads what could not be put back.

Note [Whose random numbers]
A batch is drawn on the script's global RNG, as in `for batch in loader`, wherever the place can be found
without the RNG state of every earlier draw: a pass's first batch, a map-style data set, a collate function.
A stream or a sampler may keep what it drew, as a shuffle buffer does. So after the first batch those run on a
`SideRng`, which the steps in between do not touch.
"""
