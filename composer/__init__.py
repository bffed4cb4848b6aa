"""Music in time: the timeline, the three processes that play it, and the messages between them."""

from composer.client import Client
from composer.protocol.control import Coming, Status, Steered, Stopping
from composer.streaming import stream

__all__ = ["Client", "Coming", "Status", "Steered", "Stopping", "stream"]
