"""Finds the state that a loop changes, whether or not `state=` names it.

When the first loop begins, `baseline` walks all that the script can reach, and keeps a shallow copy of each
object. A newcomer runs the same set-up, so it has the same objects under the same routes. At a boundary,
`capture` compares each object with its copy and encodes the differences. To go back, `restore` gives each
object its baseline contents with those differences applied. So what first changed after the boundary goes
back too, identities and aliases are kept, and what the loop never changed is never stored or written.

    scope       which packages are walked, and what the user has marked
    facets      how each kind of object is read and written; dispatch picks them for a type
    roots       frames, module globals and torch's switches; liveness says which variables will be read
    patches     what the script assigns in libraries; services, queues, threads, stores, maps and loggers,
                what it keeps in plumbing; plumbing, how that is made again
    background  work that the steps hand to threads; prefetchers, threads that hand the steps their batches;
                syntax, what the source says of both
    part        what lies under `data=`, which also goes back to the start of a pass
    memory      the contents of tensors and arrays
    schema      the stored differences
"""

from closeranks.state.discovery.finder import Finder
from closeranks.state.discovery.restore import LeftOutError, MissingError
from closeranks.state.discovery.schema import UnrestorableError
from closeranks.state.discovery.scope import transient

__all__ = ["Finder", "LeftOutError", "MissingError", "UnrestorableError", "transient"]
