"""Weight sync from trainers to generators, in which neither waits for the other.

In the trainer::

    with cr.weights.Publisher("/shared/policy", groups=job.groups) as publisher:
        ...
        publisher.publish(model.state_dict(), version=step.index)

In each generator, which is a job of its own::

    with cr.weights.Subscriber("/shared/policy") as subscriber:
        version = subscriber.update(model.state_dict(), timeout=60)
"""

from .errors import Mismatch, PublisherLost, Superseded
from .publisher import Publisher
from .stream import Stream
from .subscriber import Prefetch, Subscriber

__all__ = ["Mismatch", "Prefetch", "Publisher", "PublisherLost", "Stream", "Subscriber", "Superseded"]
