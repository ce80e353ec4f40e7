"""Bringing what older formats hold to today's. No other module knows an older format.

Each `upgrade_` function returns what is already in today's format as it is, and none of them runs
stored code.
"""

FORMAT_VERSION = 3
