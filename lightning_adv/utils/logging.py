"""The library's logger. Like Lightning's, it writes to stderr unless the root logger already has a handler."""

import logging

logger = logging.getLogger("lightning_adv")
logger.setLevel(logging.INFO)
if not logging.getLogger().hasHandlers():
    logger.addHandler(logging.StreamHandler())
    logger.propagate = False
