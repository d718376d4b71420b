"""The size of the staging through which offloaded weights reach a GPU. Free of torch."""

from kodkod.system.units import MB

SLOTS, SLOT_BYTES = 2, 16 * MB
"""At 12 GB/s a slot's upload takes over a millisecond, which hides the launches that use it."""

STAGING_BYTES = SLOTS * SLOT_BYTES
"""What the staging takes on its GPU, and again in system memory."""
