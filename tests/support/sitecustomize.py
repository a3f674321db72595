"""Python runs this as each child process of a test starts, and `conftest.py` runs it.

With torch and Lightning imported, a full collection takes about a second, and the default
thresholds spend a fifth of the imports' time on them.
"""

import gc

gc.set_threshold(100_000, 50, 100)
